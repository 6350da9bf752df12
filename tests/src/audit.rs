//! The controller's requests, as the API server's audit log records them.

use std::{
    collections::HashSet,
    fs::{self, File},
    io::{BufRead, BufReader, Seek, SeekFrom},
    path::PathBuf,
    time::Duration,
};

use jiff::Timestamp;
use serde_json::Value;

use crate::wait;

/// The audit log also has the requests of the tenant of this name.
pub const AUDITED_TENANT: &str = "audited";

/// A place in the audit log.
#[derive(Clone, Debug)]
pub struct Audit {
    path: PathBuf,
    offset: u64,
    /// A request is logged after its effect can be seen, so the offset alone would let in earlier ones.
    since: Timestamp,
}

/// One request by the controller, as itself or as someone that it impersonated.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct AuditEntry {
    /// A server-side apply is a `patch`, also when it creates.
    pub verb: String,
    pub uri: String,
    /// Such as `configmaps`. This and the next three are empty where they do not apply.
    pub resource: String,
    pub subresource: String,
    pub namespace: String,
    pub name: String,
    pub impersonated: Option<String>,
    pub code: u64,
    pub annotations: Value,
}

impl AuditEntry {
    /// Whether it asked to change what is stored, which dry runs and access reviews do not.
    pub fn is_write(&self) -> bool {
        let reads = matches!(self.verb.as_str(), "get" | "list" | "watch");
        !(reads || self.uri.contains("dryRun=") || self.resource.ends_with("reviews"))
    }

    /// Watches and the lease are all that a controller at rest may ask for.
    pub fn is_watch_or_lease(&self) -> bool {
        self.verb == "watch" || self.resource == "leases"
    }

    fn parse(line: &[u8], since: Timestamp) -> Option<Self> {
        // The first and the last line may be partial.
        let event: Value = serde_json::from_slice(line).ok()?;
        let optional = |pointer| event.pointer(pointer).and_then(Value::as_str).map(str::to_owned);
        let text = |pointer| optional(pointer).unwrap_or_default();
        let end_of_watch = event["verb"] == "watch" && event["stage"] == "ResponseComplete";
        let received: Timestamp = text("/requestReceivedTimestamp").parse().ok()?;
        (!end_of_watch && received >= since).then(|| Self {
            verb: text("/verb"),
            uri: text("/requestURI"),
            resource: text("/objectRef/resource"),
            subresource: text("/objectRef/subresource"),
            namespace: text("/objectRef/namespace"),
            name: text("/objectRef/name"),
            impersonated: optional("/impersonatedUser/username"),
            code: event["responseStatus"]["code"].as_u64().unwrap_or_default(),
            annotations: event["annotations"].clone(),
        })
    }
}

impl Audit {
    pub(crate) fn from_now(path: PathBuf) -> Self {
        Self { offset: fs::metadata(&path).map_or(0, |file| file.len()), path, since: Timestamp::now() }
    }

    /// Everything since this place.
    pub fn entries(&self) -> Vec<AuditEntry> {
        let mut file = File::open(&self.path).expect("the API server writes an audit log");
        file.seek(SeekFrom::Start(self.offset)).expect("a regular file");
        BufReader::new(file)
            .split(b'\n')
            .filter_map(|line| AuditEntry::parse(&line.expect("a readable log"), self.since))
            .collect()
    }

    /// All but watches and the lease.
    pub fn requests(&self) -> Vec<AuditEntry> {
        self.entries().into_iter().filter(|entry| !entry.is_watch_or_lease()).collect()
    }

    /// All writes but the lease's.
    pub fn writes(&self) -> Vec<AuditEntry> {
        self.requests().into_iter().filter(AuditEntry::is_write).collect()
    }

    /// As [`Self::writes`], without the one write to each webhook configuration that replaces the password.
    pub fn writes_after_outage(&self) -> Vec<AuditEntry> {
        let (mut writes, mut seen) = (self.writes(), HashSet::new());
        writes.retain(|write| !(write.resource.ends_with("webhookconfigurations") && seen.insert(write.uri.clone())));
        writes
    }

    /// Waits until the controller has made none of [`Self::requests`] for `pause`, and gives the place after that.
    pub async fn settled(&self, pause: Duration) -> Self {
        wait("the controller to come to rest", async || {
            let place = Self::from_now(self.path.clone());
            tokio::time::sleep(pause).await;
            let requests = place.requests();
            if requests.is_empty() { Ok(place) } else { Err(requests) }
        })
        .await
    }
}
