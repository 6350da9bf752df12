//! A headless Firefox, driven through WebDriver.
//!
//! The browser and its driver have a network namespace of their own, with only loopback in it. So they can request
//! nothing from elsewhere. The one connection to the driver passes through the sandbox's standard input and output.

use std::{fs, process::Stdio};

use bytes::Bytes;
use http::Request;
use http_body_util::{BodyExt, Full};
use hyper::client::conn::http1::{self, SendRequest};
use hyper_util::rt::TokioIo;
use serde_json::{Value, json};
use tempfile::TempDir;
use tokio::process::{Child, Command};

use crate::{PATIENCE, command::missing, items, process::tail, run, text};

const DRIVER: &str = "127.0.0.1:4444";
/// The sandbox ends with this script, and so when its standard input closes.
const RELAY: &str = r#"geckodriver --host 127.0.0.1 --port 4444 >&2 &
until exec 3<>/dev/tcp/127.0.0.1/4444; do kill -0 $! || exit; sleep 0.1; done
cat <&3 & cat >&3"#;
/// The key under which WebDriver gives an element.
const ELEMENT: &str = "/element-6066-11e4-a52e-4f735466cecf";

pub struct Browser {
    driver: SendRequest<Full<Bytes>>,
    session: String,
    _sandbox: Child,
    home: TempDir,
}

impl Browser {
    pub async fn start() -> Self {
        run(Command::new("geckodriver").arg("--version")).await.success();
        let home = tempfile::tempdir().expect("a temporary directory");
        let log = fs::File::create(home.path().join("log")).expect("the directory is writable");
        let mut command = Command::new("bwrap");
        command.args([
            "--unshare-net",
            "--unshare-pid",
            "--die-with-parent",
            "--dev-bind",
            "/",
            "/",
            "--proc",
            "/proc",
        ]);
        command.args(["bash", "-c", RELAY]).env("HOME", home.path()).env("TMPDIR", home.path());
        command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(log).kill_on_drop(true);
        let mut sandbox = command.spawn().unwrap_or_else(|error| missing("bwrap", &error));
        let (input, output) = sandbox.stdin.take().zip(sandbox.stdout.take()).expect("both are piped");
        let stream = TokioIo::new(tokio::io::join(output, input));
        let (driver, connection) = http1::handshake(stream).await.expect("a handshake sends nothing");
        tokio::spawn(connection);
        let mut browser = Self { driver, session: "/session".to_owned(), _sandbox: sandbox, home };
        let wanted = json!({"moz:firefoxOptions": {"args": ["-headless", "--width=1280", "--height=900"]}});
        let session = browser.post("", json!({"capabilities": {"alwaysMatch": wanted}})).await;
        browser.session = format!("/session/{}", text(&session, "/sessionId"));
        browser
    }

    /// Opens the page as a file.
    pub async fn open(&mut self, page: &str) {
        let path = self.home.path().join("page.html");
        fs::write(&path, page).expect("the directory is writable");
        self.post("/url", json!({"url": format!("file://{}", path.display())})).await;
    }

    /// Clicks the first element at an XPath.
    pub async fn click(&mut self, xpath: &str) {
        let element = self.find(xpath).await;
        self.post(&format!("{element}/click"), json!({})).await;
    }

    pub async fn type_into(&mut self, xpath: &str, keys: &str) {
        let element = self.find(xpath).await;
        self.post(&format!("{element}/value"), json!({"text": keys})).await;
    }

    /// Runs the body of a function in the page, and waits for its result if that is a promise.
    pub async fn evaluate(&mut self, script: &str) -> Value {
        self.post("/execute/sync", json!({"script": script, "args": []})).await
    }

    /// The text of each element that a CSS selector finds and that is shown.
    pub async fn texts(&mut self, selector: &str) -> Vec<String> {
        let shown = format!("[...document.querySelectorAll({})].filter(one => one.checkVisibility())", json!(selector));
        let texts = self.evaluate(&format!("return {shown}.map(one => one.textContent)")).await;
        items(&texts).map(|one| text(one, "").to_owned()).collect()
    }

    async fn find(&mut self, xpath: &str) -> String {
        let found = self.post("/element", json!({"using": "xpath", "value": xpath})).await;
        format!("/element/{}", text(&found, ELEMENT))
    }

    async fn post(&mut self, path: &str, body: Value) -> Value {
        let request = Request::post(format!("{}{path}", self.session));
        let request = request.header("host", DRIVER).header("content-type", "application/json");
        let request = request.body(Full::from(body.to_string())).expect("a valid request");
        let exchange = async {
            self.driver.ready().await?;
            let (head, answer) = self.driver.send_request(request).await?.into_parts();
            hyper::Result::Ok((head.status, answer.collect().await?.to_bytes()))
        };
        match tokio::time::timeout(PATIENCE, exchange).await {
            Ok(Ok((status, answer))) if status.is_success() => {
                serde_json::from_slice::<Value>(&answer).expect("WebDriver answers in JSON")["value"].take()
            }
            failed => panic!("{path} {body}: {failed:?}\n{}", tail(&self.home.path().join("log"))),
        }
    }
}
