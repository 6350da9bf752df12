//! The real OPA, as a server on loopback.

use std::{
    io::{Read, Write},
    net::{SocketAddr, TcpListener, TcpStream},
    process::{Child, Command, Stdio},
    time::{Duration, Instant},
};

use serde_json::Value;
use witgate_rego::Dialect;

#[derive(Debug)]
pub(crate) enum Outcome {
    Value(Option<Value>),
    Refused(String),
    Failed(String),
}

impl Outcome {
    pub(crate) fn agrees_with(&self, other: &Self) -> bool {
        match (self, other) {
            (Self::Value(a), Self::Value(b)) => a == b,
            (Self::Failed(a), Self::Failed(b)) => {
                a.contains("eval_conflict_error") && b.contains("eval_conflict_error")
            }
            (Self::Refused(a), Self::Refused(b)) => !a.is_empty() && !b.is_empty(),
            _ => false,
        }
    }
}

pub(crate) struct Opa {
    process: Child,
    address: SocketAddr,
}

impl Opa {
    pub(crate) fn start(dialect: Dialect) -> Self {
        let address = TcpListener::bind("127.0.0.1:0").and_then(|probe| probe.local_addr()).expect("a free port");
        let process = Command::new("opa")
            .args(["run", "--server", "--skip-version-check", "--log-level=error", &format!("--addr={address}")])
            .args((dialect == Dialect::V0).then_some("--v0-compatible"))
            .env("TZ", "UTC")
            .stderr(Stdio::null())
            .spawn()
            .expect("opa is on PATH");
        let opa = Self { process, address };
        let deadline = Instant::now() + Duration::from_secs(120);
        while TcpStream::connect(address).is_err() {
            assert!(Instant::now() < deadline, "opa did not start");
            std::thread::sleep(Duration::from_millis(20));
        }
        opa
    }

    /// The body of a success, or of anything else.
    fn request(&self, line: &str, body: &str) -> Result<String, String> {
        let mut stream = TcpStream::connect(self.address).expect("opa listens");
        let mut answer = String::new();
        let request = format!("{line} HTTP/1.0\r\nContent-Length: {}\r\n\r\n{body}", body.len());
        stream.set_read_timeout(Some(Duration::from_secs(120))).expect("a timeout");
        stream.write_all(request.as_bytes()).expect("opa reads");
        stream.read_to_string(&mut answer).expect("opa answers");
        let body = answer.split_once("\r\n\r\n").map_or("", |(_, body)| body);
        if answer.starts_with("HTTP/1.0 200") { Ok(body.to_owned()) } else { Err(body.replace(['"', ' ', '\n'], "")) }
    }

    /// Replaces the module under test. Returns why it was refused, which is empty if OPA dropped the connection.
    pub(crate) fn load(&self, module: &str) -> Option<String> {
        self.load_as("p", module)
    }

    pub(crate) fn load_as(&self, name: &str, module: &str) -> Option<String> {
        self.request(&format!("PUT /v1/policies/{name}"), module).err()
    }

    pub(crate) fn evaluate(&self, input: &str) -> Outcome {
        match self.request("POST /v1/data/p/out", &format!("{{\"input\": {input}}}")) {
            Ok(body) => Outcome::Value(serde_json::from_str::<Value>(&body).expect("JSON").get("result").cloned()),
            Err(why) => Outcome::Failed(why),
        }
    }
}

impl Drop for Opa {
    fn drop(&mut self) {
        _ = self.process.kill();
        _ = self.process.wait();
    }
}
