//! Acting on the cluster as someone.

use std::{
    collections::HashMap,
    ffi::OsStr,
    fmt::{self, Display},
    path::{Path, PathBuf},
    sync::Arc,
};

use kube::{
    Api, Client, Config,
    api::{ApiResource, DeleteParams, DynamicObject, ListParams, Patch, PatchParams, PostParams, TypeMeta},
    config::{KubeConfigOptions, Kubeconfig},
    core::GroupVersion,
    discovery::{self, Scope},
};
use parking_lot::Mutex;
use serde_json::{Value, json};
use tokio::process::Command;

use crate::{Output, run, witgate_binary};

/// Why a request failed.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Refusal {
    /// The HTTP status, or 0 if there was no answer.
    pub code: u16,
    pub message: String,
}

impl From<kube::Error> for Refusal {
    fn from(error: kube::Error) -> Self {
        match error {
            kube::Error::Api(status) => Self { code: status.code, message: status.message },
            other => Self { code: 0, message: other.to_string() },
        }
    }
}

impl Display for Refusal {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.message)
    }
}

impl std::error::Error for Refusal {}

/// The documents of a YAML stream.
pub fn documents(yaml: &str) -> Vec<Value> {
    serde_saphyr::from_multiple(yaml).unwrap_or_else(|error| panic!("the test's YAML is malformed: {error}"))
}

/// Credentials with a default namespace.
///
/// A manifest is YAML text or a [`Value`]. With several documents, all are sent and the last one's answer is returned.
#[derive(Clone)]
pub struct User {
    name: String,
    namespace: String,
    kubeconfig: PathBuf,
    client: Client,
    field_manager: String,
    dry_run: bool,
    kinds: Arc<Mutex<HashMap<String, (ApiResource, Scope)>>>,
}

impl User {
    pub(crate) async fn connect(name: &str, kubeconfig: PathBuf) -> Self {
        let file = Kubeconfig::read_from(&kubeconfig).expect("a readable kubeconfig");
        let config = Config::from_custom_kubeconfig(file, &KubeConfigOptions::default()).await;
        let mut config = config.expect("a valid kubeconfig");
        (config.proxy_url, config.default_retry) = (None, false);
        Self {
            name: name.to_owned(),
            namespace: config.default_namespace.clone(),
            kubeconfig,
            client: Client::try_from(config).expect("a client"),
            field_manager: "test".to_owned(),
            dry_run: false,
            kinds: Arc::default(),
        }
    }

    pub fn name(&self) -> &str {
        &self.name
    }

    pub fn namespace(&self) -> &str {
        &self.namespace
    }

    pub fn kubeconfig(&self) -> &Path {
        &self.kubeconfig
    }

    pub fn client(&self) -> Client {
        self.client.clone()
    }

    /// The same user with another default namespace. Commands keep the kubeconfig's, so give them `-n`.
    pub fn within(&self, namespace: &str) -> Self {
        Self { namespace: namespace.to_owned(), ..self.clone() }
    }

    /// The same user writing as another field manager than `test`.
    pub fn as_manager(&self, field_manager: &str) -> Self {
        Self { field_manager: field_manager.to_owned(), ..self.clone() }
    }

    /// The same user, whose writes are admitted but not stored.
    pub fn dry_run(&self) -> Self {
        Self { dry_run: true, ..self.clone() }
    }

    /// A server-side apply that overrides conflicts.
    pub async fn apply(&self, manifest: impl Display) -> Result<Value, Refusal> {
        let params = self.patch_params().force();
        let mut answer = Value::Null;
        for object in documents(&manifest.to_string()) {
            let api = self.api_of(&object).await?;
            answer = json!(api.patch(text(&object, "/metadata/name"), &params, &Patch::Apply(&object)).await?);
        }
        Ok(answer)
    }

    pub async fn create(&self, manifest: impl Display) -> Result<Value, Refusal> {
        let params = PostParams { dry_run: self.dry_run, field_manager: Some(self.field_manager.clone()) };
        let mut answer = Value::Null;
        for object in documents(&manifest.to_string()) {
            let api = self.api_of(&object).await?;
            answer = json!(api.create(&params, &serde_json::from_value(object).expect("an object")).await?);
        }
        Ok(answer)
    }

    /// A JSON merge patch.
    pub async fn patch(&self, api_version: &str, kind: &str, name: &str, patch: Value) -> Result<Value, Refusal> {
        let api = self.api(api_version, kind).await?;
        Ok(json!(api.patch(name, &self.patch_params(), &Patch::Merge(patch)).await?))
    }

    pub async fn delete(&self, api_version: &str, kind: &str, name: &str) -> Result<(), Refusal> {
        let params = DeleteParams { dry_run: self.dry_run, ..DeleteParams::background() };
        self.api(api_version, kind).await?.delete(name, &params).await?;
        Ok(())
    }

    /// `None` only if it does not exist. Any other failure panics.
    pub async fn get(&self, api_version: &str, kind: &str, name: &str) -> Option<Value> {
        let found = async { Ok::<_, Refusal>(self.api(api_version, kind).await?.get_opt(name).await?) };
        found.await.unwrap_or_else(|error| panic!("cannot get {kind} {name}: {error}")).map(|object| json!(object))
    }

    /// The stored state of an object that was returned earlier.
    pub async fn refresh(&self, object: &Value) -> Option<Value> {
        let [api_version, kind, name] = ["/apiVersion", "/kind", "/metadata/name"].map(|path| text(object, path));
        self.beside(object).get(api_version, kind, name).await
    }

    pub async fn list(&self, api_version: &str, kind: &str) -> Vec<Value> {
        let all = ListParams::default();
        let list = async { Ok::<_, Refusal>(self.api(api_version, kind).await?.list(&all).await?) };
        let list = list.await.unwrap_or_else(|error| panic!("cannot list {kind}: {error}"));
        // The items of a built-in kind's list do not name their kind.
        let types = TypeMeta { api_version: api_version.to_owned(), kind: kind.to_owned() };
        list.into_iter().map(|object| json!(DynamicObject { types: Some(types.clone()), ..object })).collect()
    }

    /// The body of any path of the API server.
    pub async fn get_text(&self, path: &str) -> Result<String, Refusal> {
        Ok(self.client.request_text(http::Request::get(path).body(Vec::new()).expect("a valid path")).await?)
    }

    /// A kind's API, in the default namespace if it is namespaced.
    pub async fn api(&self, api_version: &str, kind: &str) -> Result<Api<DynamicObject>, Refusal> {
        let key = format!("{api_version} {kind}");
        if !self.kinds.lock().contains_key(&key) {
            let gvk = api_version.parse::<GroupVersion>().expect("a valid apiVersion").with_kind(kind);
            let (resource, capabilities) = discovery::pinned_kind(&self.client, &gvk).await?;
            self.kinds.lock().insert(key.clone(), (resource, capabilities.scope));
        }
        Ok(match &self.kinds.lock()[&key] {
            (resource, Scope::Namespaced) => Api::namespaced_with(self.client(), &self.namespace, resource),
            (resource, Scope::Cluster) => Api::all_with(self.client(), resource),
        })
    }

    pub async fn kubectl(&self, arguments: impl IntoIterator<Item = impl AsRef<OsStr>>) -> Output {
        run(self.command("kubectl").args(arguments)).await
    }

    pub async fn witgate(&self, arguments: impl IntoIterator<Item = impl AsRef<OsStr>>) -> Output {
        run(self.command(witgate_binary()).args(arguments)).await
    }

    /// What `witgate status -A` lists as left over.
    pub async fn leftovers(&self) -> Vec<Value> {
        let status = self.witgate(["status", "-A", "-o", "json"]).await;
        let report: Value = status.stdout.parse().unwrap_or_default();
        items(&report["items"]).filter(|item| item["trouble"] == "leftOver").cloned().collect()
    }

    /// Runs a command line that witgate has printed.
    pub async fn shell(&self, line: &str) -> Output {
        run(self.command("sh").args(["-c", line])).await
    }

    /// A command with this user's kubeconfig, for [`run`]. kubectl, Helm and witgate keep their caches beside it.
    pub fn command(&self, program: impl AsRef<OsStr>) -> Command {
        let mut command = Command::new(program);
        command.env("KUBECONFIG", &self.kubeconfig).env_remove("HTTPS_PROXY").env_remove("https_proxy");
        for variable in ["KUBECACHEDIR", "HELM_CACHE_HOME", "HELM_CONFIG_HOME", "HELM_DATA_HOME", "WITGATE_CACHE_DIR"] {
            command.env(variable, self.kubeconfig.with_file_name("cache"));
        }
        command
    }

    fn beside(&self, object: &Value) -> Self {
        self.within(object["metadata"]["namespace"].as_str().unwrap_or(&self.namespace))
    }

    async fn api_of(&self, object: &Value) -> Result<Api<DynamicObject>, Refusal> {
        self.beside(object).api(text(object, "/apiVersion"), text(object, "/kind")).await
    }

    fn patch_params(&self) -> PatchParams {
        PatchParams { dry_run: self.dry_run, ..PatchParams::apply(&self.field_manager).validation_strict() }
    }
}

/// The string at a JSON pointer, which must be there.
pub fn text<'a>(object: &'a Value, pointer: &str) -> &'a str {
    object.pointer(pointer).and_then(Value::as_str).unwrap_or_else(|| panic!("no text at {pointer} in {object}"))
}

/// The items of a list that may be absent.
pub fn items(list: &Value) -> impl Iterator<Item = &Value> {
    list.as_array().into_iter().flatten()
}
