//! A real OCI registry, and the machine of someone who is logged in to it.

use std::{ffi::OsStr, fs, path::PathBuf};

use base64::{
    Engine,
    prelude::{BASE64_STANDARD, BASE64_URL_SAFE_NO_PAD},
};
use parking_lot::Mutex;
use rcgen::{CertificateParams, KeyPair, PKCS_ECDSA_P256_SHA256};
use ring::{
    rand::SystemRandom,
    signature::{ECDSA_P256_SHA256_FIXED_SIGNING, EcdsaKeyPair},
};
use serde_json::{Value, json};
use tokio::{net::TcpStream, process::Command};

use crate::{
    Output, Reply, Sigstore, Stub, StubRequest,
    authority::Authority,
    process::{Group, Process, free_port},
    run, wait, witgate_binary,
};

/// [`Registry::PASSWORD`] under bcrypt, at its lowest cost.
const HTPASSWD: &str = "pusher:$2y$04$abcdefghijklmnopqrstuuXcjcm5avyCiJoD2uS24xa2lb6fjMB3G\n";

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Access {
    /// Plain HTTP, for anyone.
    Open,
    /// TLS under a private authority, and a password.
    Password,
    /// The same, with a certificate that is its own authority, as Distribution's docs make it.
    SelfSigned,
    /// Plain HTTP, and tokens from a service on another port.
    Token,
}

/// `docker-registry` on loopback.
pub struct Registry {
    process: Mutex<Option<Process>>,
    group: Group,
    host: String,
    access: Access,
    authority: Authority,
    tokens: Option<Stub>,
}

impl Registry {
    pub const USER: &str = "pusher";
    pub const PASSWORD: &str = "open-sesame";
    pub const REFRESH_TOKEN: &str = "a-refresh-token";

    pub async fn start(access: Access) -> Self {
        let authority =
            if access == Access::SelfSigned { Authority::self_signed_on_loopback() } else { Authority::new() };
        let (group, host) = (Group::new(), format!("127.0.0.1:{}", free_port()));
        group.write("ca.pem", authority.pem());
        let mut config = json!({
            "version": "0.1",
            "storage": {"filesystem": {"rootdirectory": group.path("storage")}},
            "http": {"addr": host},
        });
        let tokens = if access == Access::Token { Some(token_service(&group).await) } else { None };
        if let Some(tokens) = &tokens {
            let realm = format!("http://{}/token", tokens.host());
            config["auth"] =
                json!({"token": {"realm": realm, "service": "test", "issuer": "test", "rootcertbundle": "issuer.pem"}});
        } else if access != Access::Open {
            let identity = authority.server();
            let key = group.write("tls.key", identity.signing_key.serialize_pem());
            config["http"]["tls"] = json!({"certificate": group.write("tls.crt", identity.cert.pem()), "key": key});
            config["auth"] = json!({"htpasswd": {"realm": "test", "path": group.write("htpasswd", HTPASSWD)}});
        }
        group.write("registry.yaml", config.to_string());
        let registry = Self { process: Mutex::default(), group, host, access, authority, tokens };
        registry.write("config.json", registry.docker_config(Self::PASSWORD).to_string());
        registry.resume().await;
        registry
    }

    pub fn stop(&self) {
        self.process.lock().take();
    }

    pub async fn resume(&self) {
        let mut command = std::process::Command::new("docker-registry");
        *self.process.lock() = Some(self.group.spawn("docker-registry", command.args(["serve", "registry.yaml"])));
        wait("the registry to listen", async || {
            if let Some(process) = self.process.lock().as_mut() {
                process.assert_running();
            }
            TcpStream::connect(&self.host).await
        })
        .await;
    }

    /// With its port.
    pub fn host(&self) -> &str {
        &self.host
    }

    pub fn ca(&self) -> String {
        self.authority.pem()
    }

    pub fn token_service(&self) -> &Stub {
        self.tokens.as_ref().expect("the registry uses tokens")
    }

    pub fn docker_config(&self, password: &str) -> Value {
        json!({"auths": {&self.host: {"auth": BASE64_STANDARD.encode(format!("{}:{password}", Self::USER))}}})
    }

    /// A file in the directory in which commands run, which is also their `DOCKER_CONFIG`.
    pub fn path(&self, name: &str) -> PathBuf {
        self.group.path(name)
    }

    pub fn write(&self, name: &str, contents: impl AsRef<[u8]>) -> PathBuf {
        self.group.write(name, contents)
    }

    /// A command that has the credentials and trusts the authority.
    pub fn command(&self, program: impl AsRef<OsStr>) -> Command {
        let (mut command, home) = (Command::new(program), self.path(""));
        command.current_dir(&home).env("HOME", &home).env("DOCKER_CONFIG", &home).env("KUBECONFIG", "absent");
        command.env("SSL_CERT_FILE", self.path("ca.pem")).env("COSIGN_PASSWORD", "");
        command.env("WITGATE_CACHE_DIR", self.path("cache"));
        let root = Some(self.path("trusted_root.json")).filter(|root| root.exists());
        command.env("WITGATE_TRUSTED_ROOT", root.unwrap_or_default());
        command
    }

    /// `arguments` are separated by spaces.
    pub async fn tool(&self, program: impl AsRef<OsStr>, arguments: &str) -> Output {
        run(self.command(program).args(arguments.split(' '))).await
    }

    pub async fn witgate(&self, arguments: &str) -> Output {
        self.tool(witgate_binary(), arguments).await
    }

    /// `oras`, with a verb that reaches one registry.
    pub async fn oras(&self, arguments: &str) -> Output {
        self.tool("oras", &format!("{arguments} --plain-http={}", self.is_plain())).await
    }

    /// Runs a shell's `line` where nothing can be reached but a second server with this one's address and contents.
    pub async fn without_network(&self, line: &str) -> Output {
        let probe = format!("oras repo list --plain-http={} {}", self.is_plain(), self.host);
        let serve = "docker-registry serve registry.yaml >/dev/null 2>&1 &";
        let script = format!("{serve} until {probe} >/dev/null 2>&1; do kill -0 $! || exit 99; done; {line}");
        let isolated = ["--dev-bind", "/", "/", "--unshare-net", "--unshare-pid", "--die-with-parent"];
        run(self.command("bwrap").args(isolated).args(["sh", "-c", &script])).await
    }

    fn is_plain(&self) -> bool {
        matches!(self.access, Access::Open | Access::Token)
    }

    /// Writes `trusted_root.json`, which commands then use.
    pub fn trust(&self, sigstore: &Sigstore) {
        self.write("trusted_root.json", sigstore.trusted_root());
    }

    /// Gives the reference with its digest.
    pub async fn push(&self, name: &str, component: &[u8]) -> String {
        self.write("pushed.wasm", component);
        self.witgate(&format!("push pushed.wasm oci://{}/{name}", self.host)).await.success().trim().to_owned()
    }

    /// Pushes an image whose config has `name`, such as `app:1`, as its label `name`. Gives the reference with its digest.
    pub async fn push_image(&self, name: &str) -> String {
        self.write(
            "image.json",
            json!({"architecture": "amd64", "os": "linux", "config": {"Labels": {"name": name}}}).to_string(),
        );
        self.write("layer.tar", [0; 1024]);
        let (reference, config) =
            (format!("{}/{name}", self.host), "image.json:application/vnd.oci.image.config.v1+json");
        let pushed = self.oras(&format!("push {reference} --config {config} --format json layer.tar")).await.json();
        format!("{reference}@{}", crate::text(&pushed, "/digest"))
    }

    /// Makes `NAME.key` and gives the text of `NAME.pub`.
    pub async fn key_pair(&self, name: &str) -> String {
        self.tool("cosign", &format!("generate-key-pair --output-key-prefix {name}")).await.success();
        fs::read_to_string(self.path(&format!("{name}.pub"))).expect("cosign wrote it")
    }

    /// Runs `cosign sign` or `cosign attest` with `KEY.key`, and with no transparency log or other service.
    pub async fn cosign(&self, verb_and_flags: &str, key: &str, reference: &str) {
        let alone = "--use-signing-config=false --tlog-upload=false";
        self.tool("cosign", &format!("{verb_and_flags} --key {key}.key {alone} {reference}")).await.success();
    }
}

/// Grants the scope that is asked for to whoever has the password or the refresh token, and nothing to others.
async fn token_service(group: &Group) -> Stub {
    let (pair, random) =
        (KeyPair::generate_for(&PKCS_ECDSA_P256_SHA256).expect("a source of randomness"), SystemRandom::new());
    let certificate = CertificateParams::default().self_signed(&pair).expect("a valid certificate");
    group.write("issuer.pem", certificate.pem());
    let key = EcdsaKeyPair::from_pkcs8(&ECDSA_P256_SHA256_FIXED_SIGNING, &pair.serialize_der(), &random);
    let (key, chain) = (key.expect("a key on P-256"), [BASE64_STANDARD.encode(certificate.der())]);
    let password = format!("Basic {}", BASE64_STANDARD.encode(format!("{}:{}", Registry::USER, Registry::PASSWORD)));
    Stub::start(move |StubRequest { path, authorization, body }| {
        let fields = path.split_once('?').map_or(body.as_str(), |(_, query)| query);
        let field = |name| form_urlencoded::parse(fields.as_bytes()).find(|(key, _)| key == name).map(|(_, value)| value);
        let is_known = authorization.as_ref() == Some(&password) || field("refresh_token").as_deref() == Some(Registry::REFRESH_TOKEN);
        let scope = field("scope").unwrap_or_default();
        let access = match scope.split(':').collect::<Vec<_>>()[..] {
            [kind, name, actions] if is_known => json!([{"type": kind, "name": name, "actions": actions.split(',').collect::<Vec<_>>()}]),
            _ => json!([]),
        };
        let claims = json!({"iss": "test", "aud": field("service"), "exp": jiff::Timestamp::now().as_second() + 600, "access": access});
        let parts = [json!({"typ": "JWT", "alg": "ES256", "x5c": chain}), claims];
        let signed = parts.map(|part| BASE64_URL_SAFE_NO_PAD.encode(part.to_string())).join(".");
        let signature = BASE64_URL_SAFE_NO_PAD.encode(key.sign(&random, signed.as_bytes()).expect("a source of randomness"));
        let name = if body.is_empty() { "token" } else { "access_token" };
        Reply::Body(json!({name: format!("{signed}.{signature}")}).to_string().into())
    })
    .await
}
