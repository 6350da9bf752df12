use std::process::Stdio;

use base64::{Engine, prelude::BASE64_STANDARD};
use http::{Request, StatusCode};
use kube::{Client, Config, client::Body};
use rustls::pki_types::{CertificateDer, pem::PemObject};
use serde_json::{Value, json};
use tokio::{
    io::{AsyncBufReadExt, AsyncRead, AsyncWriteExt, BufReader},
    process::{Child, Command},
};

use crate::{
    as_cluster::CONFIG,
    project::{Project, TEMPLATE, binary, constraint, manifest, namespace},
};

struct Served {
    client: Client,
    address: String,
    process: Child,
}

/// The lines up to and with the first that holds `mark`.
async fn read_until(output: impl AsyncRead + Unpin, mark: &str) -> String {
    let (mut output, mut text) = (BufReader::new(output), String::new());
    while !text.contains(mark) {
        assert_ne!(output.read_line(&mut text).await.unwrap(), 0, "witgate serve ended with: {text}");
    }
    text
}

impl Served {
    async fn start(project: &Project, flags: &[&str]) -> Self {
        Self::start_as(Command::new(binary()), project, flags).await
    }

    async fn start_as(mut command: Command, project: &Project, flags: &[&str]) -> Self {
        command.args(["serve", "-f", "all.yaml", "--listen=127.0.0.1:0"]).args(flags).current_dir(project.path(""));
        command.env("WITGATE_CACHE_DIR", project.path("cache"));
        let mut process = command.stdout(Stdio::piped()).stderr(Stdio::piped()).kill_on_drop(true).spawn().unwrap();
        let log = read_until(process.stderr.as_mut().unwrap(), "address=").await;
        let address = log.rsplit_once("address=").unwrap().1.trim();
        let is_plain = flags.contains(&"--plain-http");
        let mut config =
            Config::new(format!("{}://{address}", if is_plain { "http" } else { "https" }).parse().unwrap());
        if !is_plain {
            let pem = read_until(process.stdout.as_mut().unwrap(), "END CERTIFICATE").await;
            config.root_cert = Some(vec![CertificateDer::from_pem_slice(pem.as_bytes()).unwrap().to_vec()]);
        }
        Self { client: config.try_into().unwrap(), address: address.to_owned(), process }
    }

    async fn send(&self, method: &str, path: &str, body: &str) -> (StatusCode, String) {
        let request = Request::builder().method(method).uri(path).body(Body::from(body.as_bytes().to_vec())).unwrap();
        let (head, body) = self.client.send(request).await.unwrap().into_parts();
        (head.status, String::from_utf8(body.collect_bytes().await.unwrap().to_vec()).unwrap())
    }

    async fn review(&self, path: &str, labels: Value) -> Value {
        let pod = json!({"apiVersion": "v1", "kind": "Pod", "metadata": {"name": "web", "labels": labels}});
        let request = json!({"uid": "7", "operation": "CREATE", "name": "web", "namespace": "a", "object": pod});
        let review = json!({"apiVersion": "admission.k8s.io/v1", "kind": "AdmissionReview", "request": request});
        let (status, body) = self.send("POST", path, &review.to_string()).await;
        assert_eq!(status, StatusCode::OK, "{body}");
        serde_json::from_str::<Value>(&body).unwrap()["response"].take()
    }
}

#[tokio::test]
async fn denials_and_warnings_have_gatekeepers_text_and_codes() {
    let warning = manifest(
        "ClusterWasmPolicy",
        "name: chatty",
        r#"  action: warn
  source: {rego: 'package p violation[{"msg": "two\nlines"}] { true }'}"#,
    );
    let project = Project::of(&[TEMPLATE, &constraint("owned", "", ""), &warning]);
    let served = Served::start(&project, &[]).await;
    let denial = json!({
        "uid": "7", "allowed": false, "warnings": ["[chatty] two lines"],
        "status": {"code": 403, "reason": "Forbidden", "message": "[owned] web needs the label \"owner\""},
    });
    let mut answer = served.review("/validate", json!({})).await;
    let annotations = answer.as_object_mut().unwrap().remove("auditAnnotations").unwrap();
    assert!(annotations["denied"].is_string() && annotations["warned"].is_string(), "{annotations}");
    assert_eq!(answer, denial);
    let warned = served.review("/validate", json!({"owner": "me"})).await;
    assert_eq!((&warned["allowed"], &warned["status"]["code"]), (&json!(true), &json!(299)));
    assert_eq!(served.send("GET", "/readyz", "").await.0, StatusCode::OK);
    let metrics = served.send("GET", "/metrics", "").await.1;
    assert!(metrics.contains(r#"name="owned",action="deny",result="violation"} 1"#), "{metrics}");
}

#[tokio::test]
async fn decisions_are_logged_as_lines_of_text_and_no_answer_waits_for_the_logs_reader() {
    let source =
        r#"  source: {rego: 'package p violation[{"msg": input.review.object.metadata.labels.say}] { true }'}"#;
    let project = Project::of(&[&manifest("ClusterWasmPolicy", "name: p", source)]);
    let mut served = Served::start(&project, &["--plain-http"]).await;
    // These lines are several times as long as a pipe holds.
    for _ in 0..80 {
        assert_eq!(served.review("/validate", json!({"say": "\u{1}".repeat(1000)})).await["allowed"], false);
    }
    let answer = served.review("/validate", json!({"say": "last\n\" id=\"forged"})).await;
    let denied: Value = answer["auditAnnotations"]["denied"].as_str().unwrap().parse().unwrap();
    let log = read_until(served.process.stderr.as_mut().unwrap(), "forged").await;
    assert_eq!(log.lines().filter(|line| line.contains(r#" event="decision" "#)).count(), 81);
    let last = log.lines().last().unwrap();
    let start = format!(r#"Z  INFO witgate::decisions: event="decision" id={} outcome="denied" "#, denied[0]["id"]);
    assert!(last.contains(&start) && last.ends_with(r#" message="last\n\" id=\"forged""#), "{last}");

    let silent = Served::start(&project, &["--plain-http", "--no-decision-log"]).await;
    assert!(silent.review("/validate", json!({"say": "no"})).await["auditAnnotations"]["denied"].is_string());
    let id = silent.process.id().unwrap().to_string();
    assert!(Command::new("sh").args(["-c", "kill $0", &id]).status().await.unwrap().success());
    drop(silent.client);
    let log = String::from_utf8(silent.process.wait_with_output().await.unwrap().stderr).unwrap();
    assert!(!log.contains("decision"), "{log}");
}

#[tokio::test]
async fn a_mutators_patch_is_in_the_answer() {
    let spec = "  source: {file: default-labels.wasm}\n  parameters: {labels: {team: a}}";
    let project = Project::of(&[&manifest("WasmPolicy", "name: labels, namespace: a", spec)]).guest("default-labels");
    let answer = Served::start(&project, &["--plain-http"]).await.review("/mutate", json!({})).await;
    let patch: Value =
        serde_json::from_slice(&BASE64_STANDARD.decode(answer["patch"].as_str().unwrap()).unwrap()).unwrap();
    assert_eq!(patch, json!([{"op": "add", "path": "/metadata/labels/team", "value": "a"}]));
    assert_eq!(answer["patchType"], "JSONPatch");
}

#[tokio::test]
async fn a_malformed_review_is_refused_with_its_cause_and_the_server_goes_on() {
    let project = Project::of(&[TEMPLATE, &constraint("owned", "", "")]);
    let served = Served::start(&project, &["--plain-http", "--limit=request-size=1Ki"]).await;
    for (body, status, cause) in [
        ("{\n\"request\": ]", StatusCode::BAD_REQUEST, "at line 2"),
        ("{}", StatusCode::BAD_REQUEST, "has no request"),
        (r#"{"request": {"operation": "DELETE"}}"#, StatusCode::BAD_REQUEST, "needs oldObject"),
        (&" ".repeat(1025), StatusCode::PAYLOAD_TOO_LARGE, "exceeded the request-size limit of 1Ki"),
    ] {
        let (actual, text) = served.send("POST", "/validate", body).await;
        assert!(actual == status && text.contains(cause), "{actual} {text}");
    }
    assert_eq!(served.review("/validate", json!({})).await["allowed"], false);
}

#[tokio::test]
async fn a_client_that_sends_too_much_before_it_reads_still_learns_why() {
    const SIZE: usize = 32 << 20;
    let project = Project::of(&[TEMPLATE, &constraint("owned", "", "")]);
    let served = Served::start(&project, &["--plain-http", "--limit=request-time=1m"]).await;
    let mut stream = tokio::net::TcpStream::connect(&served.address).await.unwrap();
    let request = format!("POST /validate HTTP/1.1\r\nhost: a\r\ncontent-length: {SIZE}\r\n\r\n{}", " ".repeat(SIZE));
    stream.write_all(request.as_bytes()).await.unwrap();
    assert!(read_until(stream, "exceeded the request-size limit").await.starts_with("HTTP/1.1 413"));
}

#[tokio::test]
async fn constraints_leave_alone_what_the_config_excludes_or_a_label_exempts() {
    let ignored = namespace("name: a, labels: {admission.gatekeeper.sh/ignore: x}");
    for (setting, allowed) in [(CONFIG, true), (&CONFIG.replace("[webhook]", "[audit]"), false), (&ignored, true)] {
        let project = Project::of(&[TEMPLATE, &constraint("owned", "", ""), setting]);
        let answer = Served::start(&project, &["--plain-http"]).await.review("/validate", json!({})).await;
        assert_eq!(answer["allowed"], allowed, "{setting}");
    }
}

#[tokio::test]
async fn a_policy_from_a_registry_is_served_after_the_registry_has_gone() {
    let registry = witgate_tests::Registry::start(witgate_tests::Access::Open).await;
    let reference = registry.push("judge", &witgate_test_guests::bytes("misbehave")).await;
    let spec = format!("  source: {{oci: {reference:?}}}\n  parameters: {{mode: deny, message: pulled}}");
    let project = Project::of(&[&manifest("ClusterWasmPolicy", "name: judge", &spec)]);
    let served = Served::start(&project, &["--plain-http"]).await;
    registry.stop();
    assert_eq!(served.review("/validate", json!({})).await["status"]["message"], "[judge] pulled");
}

#[tokio::test]
async fn policies_are_served_from_every_form_of_a_file() {
    for (form, bytes) in crate::forms::forms(&[TEMPLATE, &constraint("owned", "", "")].join("---\n")) {
        let served = Served::start(&Project::new().file("all.yaml", bytes), &["--plain-http"]).await;
        let answer = served.review("/validate", json!({})).await;
        assert_eq!(answer["status"]["message"], "[owned] web needs the label \"owner\"", "{form}");
    }
}

#[tokio::test]
async fn a_selector_sees_a_namespace_as_test_shows_it() {
    let by_name = constraint("named", "", "namespaceSelector: {matchLabels: {kubernetes.io/metadata.name: a}}");
    for held in [namespace("name: a"), namespace("name: other")] {
        let served = Served::start(&Project::of(&[TEMPLATE, &by_name, &held]), &["--plain-http"]).await;
        let answer = served.review("/validate", json!({})).await;
        assert_eq!(answer["status"]["message"], "[named] web needs the label \"owner\"", "{held}");
    }
}

#[tokio::test]
async fn more_waiting_connections_than_descriptors_starve_no_request() {
    const DESCRIPTORS: usize = 128;
    let project = Project::of(&[TEMPLATE, &constraint("owned", "", "")]);
    let unfinished_handshakes: &[&[u8]] = &[b"", b"\x16\x03\x01\x02\x00\x01"];
    let unfinished_requests: &[&[u8]] = &[
        b"",
        b"POST /validate HTTP/1.1\r\nHo",
        b"POST /validate HTTP/1.1\r\nContent-Length: 100\r\n\r\n{",
        b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n",
        b"GET /healthz HTTP/1.1\r\n\r\n",
    ];
    for (flag, starts) in [(None, unfinished_handshakes), (Some("--plain-http"), unfinished_requests)] {
        for start in starts {
            let mut command = Command::new("sh");
            command.args(["-c", &format!(r#"ulimit -n {DESCRIPTORS} && exec "$@""#), "sh"]).arg(binary());
            let flags = Vec::from_iter(flag.into_iter().chain(["--limit=request-time=10m"]));
            let served = Served::start_as(command, &project, &flags).await;
            let mut waiting = Vec::new();
            for _ in 0..DESCRIPTORS + 10 {
                let mut stream = tokio::net::TcpStream::connect(&served.address).await.unwrap();
                stream.write_all(start).await.unwrap();
                waiting.push(stream);
            }
            assert_eq!(served.review("/validate", json!({"owner": "me"})).await["allowed"], true);
            // The answer did not come because the connections ran out of time: the last one is still open.
            let last = waiting.pop().unwrap().into_std().unwrap().peek(&mut [0]);
            assert!(start.starts_with(b"PRI") || !matches!(last, Ok(0)), "{start:?}");
            let open = std::fs::read_dir(format!("/proc/{}/fd", served.process.id().unwrap())).unwrap().count();
            assert!(open < DESCRIPTORS * 7 / 8, "{start:?}: {open} descriptors are open");
        }
    }
}
