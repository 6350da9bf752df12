//! `witgate serve` and `opa run --server` on loopback, and a client for them and for the controller.

use std::{
    fs::{self, File},
    net::TcpListener,
    process::Stdio,
};

use anyhow::{Context, Result, ensure};
use bytes::Bytes;
use kube::{Client, Config, client::Body};
use serde_json::{Value, json};
use tokio::process::{Child, Command};
use witgate_tests::{TestCluster, Usage, items, wait};

use super::{Cost, Folder, Verdict, measure};
use crate::support::admission_review;

/// How clients reach a server.
#[derive(Clone, Copy)]
pub(crate) struct Link {
    pub(crate) tls: bool,
    pub(crate) clients: usize,
}

impl Link {
    pub(crate) const PLAIN: Self = Self { tls: false, clients: 1 };
}

/// Keeps its connections open, as the API server does.
pub(crate) struct Endpoint {
    client: Client,
    path: String,
}

impl Endpoint {
    fn new(url: &str, path: &str) -> Result<Self> {
        let mut config = Config::new(url.parse()?);
        (config.accept_invalid_certs, config.root_cert, config.default_retry) = (true, Some(Vec::new()), false);
        Ok(Self { client: Client::try_from(config)?, path: path.to_owned() })
    }

    /// Where the API server would ask the controller for a verdict of the policies in `lane`.
    pub(crate) async fn of_controller(cluster: &TestCluster, lane: &str) -> Result<Self> {
        Self::of_route(cluster, &format!("validate/{lane}")).await
    }

    pub(crate) async fn of_route(cluster: &TestCluster, route: &str) -> Result<Self> {
        let path = format!("/{}/{route}", cluster.controller().secret().await);
        Self::new(&format!("https://{}", cluster.controller().address()), &path)
    }

    pub(crate) async fn post(&self, body: &Bytes) -> Result<Bytes> {
        let request = http::Request::post(&self.path).header("content-type", "application/json");
        let (head, answer) = self.client.send(request.body(Body::from(body.clone()))?).await?.into_parts();
        let answer = answer.collect_bytes().await?;
        ensure!(head.status.is_success(), "{}: {}", head.status, String::from_utf8_lossy(&answer));
        Ok(answer)
    }

    pub(crate) async fn verdict(&self, review: &Bytes) -> Result<Verdict> {
        verdict_in(&serde_json::from_slice(&self.post(review).await?)?)
    }
}

fn verdict_in(answer: &Value) -> Result<Verdict> {
    let verdict = Verdict::of(answer["response"]["status"]["message"].as_str());
    ensure!(answer["response"]["allowed"] == !verdict.denies(), "a message should come with a denial: {answer}");
    Ok(verdict)
}

/// Ends when it is dropped.
pub(crate) struct Server {
    process: Child,
    endpoint: Endpoint,
    clients: usize,
    is_opa: bool,
    _files: Folder,
}

impl Server {
    /// Serves `route` by the policies in `documents`.
    pub(crate) async fn witgate(documents: &[Value], route: &str, link: Link) -> Result<Self> {
        Self::witgate_with("", documents, route, link).await
    }

    /// As [`Self::witgate`], with more flags.
    pub(crate) async fn witgate_with(flags: &str, documents: &[Value], route: &str, link: Link) -> Result<Self> {
        let (folder, address) = prepare()?;
        folder.write_yaml("policies.yaml", documents)?;
        let tls = if link.tls { "--tls-cert=tls.crt --tls-key=tls.key" } else { "--plain-http" };
        let arguments = format!("serve -f policies.yaml --log-level=warn --listen={address} {tls} {flags}");
        let command = folder.witgate(arguments.trim_end());
        Self::start(command.into(), folder, &address, [route, "/readyz"], link).await
    }

    /// Answers with `data.bench.answer` of these Rego modules.
    pub(crate) async fn opa(modules: &[String], link: Link) -> Result<Self> {
        let (folder, address) = prepare()?;
        for (number, module) in modules.iter().enumerate() {
            folder.write(&format!("rego/{number}.rego"), module)?;
        }
        let tls = if link.tls { "--tls-cert-file=tls.crt --tls-private-key-file=tls.key" } else { "" };
        let flags = "--server --v0-compatible --skip-version-check --log-level=error";
        let command = folder.command("opa", &format!("run {flags} --addr={address} {tls} rego"));
        let server = Self::start(command.into(), folder, &address, ["/v1/data/bench/answer", "/health"], link).await?;
        Ok(Self { is_opa: true, ..server })
    }

    async fn start(
        mut command: Command,
        folder: Folder,
        address: &str,
        [path, probe]: [&str; 2],
        link: Link,
    ) -> Result<Self> {
        let log = folder.path().join("log");
        let spawned =
            command.stdin(Stdio::null()).stdout(Stdio::null()).stderr(File::create(&log)?).kill_on_drop(true).spawn();
        let mut process = spawned.with_context(|| format!("cannot run {command:?}"))?;
        let endpoint = Endpoint::new(&format!("http{}://{address}", if link.tls { "s" } else { "" }), path)?;
        let is_settled = async || {
            let probe = http::Request::get(probe).body(Vec::new()).expect("a valid path");
            endpoint.client.request_text(probe).await.is_ok() || !matches!(process.try_wait(), Ok(None))
        };
        wait("the server", is_settled).await;
        ensure!(process.try_wait()?.is_none(), "{command:?} ended: {}", fs::read_to_string(log)?);
        Ok(Self { process, endpoint, clients: link.clients, is_opa: false, _files: folder })
    }

    /// The cost of being asked to admit one of `objects`, and the answer for each.
    pub(crate) async fn answers(self, objects: &[Value]) -> Result<(Cost, Vec<Value>)> {
        let body = |object: &Value| {
            let review = admission_review(object, object["metadata"]["namespace"].as_str().unwrap_or_default());
            Bytes::from(if self.is_opa { json!({"input": review}) } else { review }.to_string())
        };
        let (bodies, process) = (Vec::from_iter(objects.iter().map(body)), self.process.id().context("it has ended")?);
        let post = async |body: &Bytes| self.endpoint.post(body).await;
        let (cost, answers) = measure::requests(|| Usage::of(process), self.clients, &bodies, post).await?;
        Ok((cost, answers.iter().map(|answer| serde_json::from_slice(answer)).collect::<Result<_, _>>()?))
    }

    pub(crate) async fn verdicts(self, objects: &[Value]) -> Result<(Cost, Vec<Verdict>)> {
        let is_opa = self.is_opa;
        let verdict = |answer: &Value| match is_opa {
            true => Ok(Verdict::of(items(&answer["result"]).filter_map(Value::as_str))),
            false => verdict_in(answer),
        };
        let (cost, answers) = self.answers(objects).await?;
        Ok((cost, answers.iter().map(verdict).collect::<Result<_>>()?))
    }
}

/// A folder with a certificate, and a free address.
fn prepare() -> Result<(Folder, String)> {
    let (folder, identity) = (Folder::new()?, rcgen::generate_simple_self_signed(["127.0.0.1".to_owned()])?);
    folder.write("tls.crt", identity.cert.pem())?;
    folder.write("tls.key", identity.signing_key.serialize_pem())?;
    Ok((folder, TcpListener::bind("127.0.0.1:0")?.local_addr()?.to_string()))
}
