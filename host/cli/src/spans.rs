//! Sends spans to an OpenTelemetry collector, as OTLP's JSON over HTTP.
//!
//! It never holds up a request: spans that the collector cannot take in time are dropped. The `opentelemetry`
//! crates are not used, because they would add a whole SDK to the build for a few spans with text attributes.

use std::{
    fmt::Debug,
    time::{Duration, SystemTime, UNIX_EPOCH},
};

use anyhow::anyhow;
use http::Uri;
use reqwest::{Client, Response};
use serde_json::{Value, json};
use tokio::sync::mpsc;
use tracing::{
    Metadata, Subscriber,
    field::{Field, Visit},
    span::{Attributes, Id, Record},
};
use tracing_subscriber::{Layer, filter::filter_fn, layer::Context, registry::LookupSpan};
use witgate_cluster::{
    outbound::{authorities, describe, http_client},
    tasks,
};

const QUEUE: usize = 4096;
const BATCH: usize = 512;
const PERIOD: Duration = Duration::from_secs(1);
const TIMEOUT: Duration = Duration::from_secs(10);

/// Exports witgate's own spans, whatever the log level. Call it within a runtime.
pub(crate) fn exporter<S: Subscriber + for<'a> LookupSpan<'a>>(
    collector: Uri,
    ca: Option<&str>,
) -> anyhow::Result<impl Layer<S>> {
    let (finished, queue) = mpsc::channel(QUEUE);
    let private =
        ca.map(|pem| authorities(pem.as_bytes())).transpose().map_err(|cause| anyhow!("--otlp-ca: {cause}"))?;
    let client = http_client(&collector, &private.unwrap_or_default())?.timeout(TIMEOUT);
    let url = format!("{}/v1/traces", collector.to_string().trim_end_matches('/'));
    let sender = tasks::spawn("exporting spans", send(client.build()?, url, queue));
    let is_ours = |metadata: &Metadata| metadata.is_span() && metadata.target().starts_with("witgate");
    Ok(Exporter { finished, _sender: sender }.with_filter(filter_fn(is_ours)))
}

async fn send(client: Client, url: String, mut queue: mpsc::Receiver<Value>) {
    let mut spans = Vec::new();
    let mut failing = false;
    while queue.recv_many(&mut spans, BATCH).await > 0 {
        let is_backlog = spans.len() == BATCH;
        let service = [attribute("service.name", "witgate"), attribute("service.version", env!("CARGO_PKG_VERSION"))];
        let scope = json!({"spans": std::mem::take(&mut spans)});
        let body = json!({"resourceSpans": [{"resource": {"attributes": service}, "scopeSpans": [scope]}]});
        let sent = client.post(&url).json(&body).send().await.and_then(Response::error_for_status);
        let cause = sent.err().map(|error| describe(&error.without_url()));
        if let Some(cause) = cause.as_ref().filter(|_| !failing) {
            tracing::warn!(cause, "cannot export spans");
        }
        failing = cause.is_some();
        if failing || !is_backlog {
            tokio::time::sleep(PERIOD).await;
        }
    }
}

struct Exporter {
    finished: mpsc::Sender<Value>,
    _sender: tasks::Task,
}

/// A span in OTLP's form, which has no end time yet.
struct OpenSpan(Value);

impl<S: Subscriber + for<'a> LookupSpan<'a>> Layer<S> for Exporter {
    fn on_new_span(&self, attributes: &Attributes, id: &Id, context: Context<S>) {
        let Some(span) = context.span(id) else { return };
        let mut open = OpenSpan(json!({
            "name": span.name(),
            "traceId": format!("{:032x}", rand::random::<u128>()),
            "spanId": format!("{:016x}", rand::random::<u64>()),
            "startTimeUnixNano": now(),
            "attributes": [],
        }));
        if let Some(parent) = span.parent()
            && let Some(OpenSpan(parent)) = parent.extensions().get()
        {
            open.descend_from(parent["traceId"].clone(), parent["spanId"].clone());
        }
        attributes.record(&mut open);
        span.extensions_mut().insert(open);
    }

    fn on_record(&self, id: &Id, values: &Record, context: Context<S>) {
        if let Some(span) = context.span(id)
            && let Some(open) = span.extensions_mut().get_mut::<OpenSpan>()
        {
            values.record(open);
        }
    }

    fn on_close(&self, id: Id, context: Context<S>) {
        if let Some(OpenSpan(mut span)) = context.span(&id).and_then(|span| span.extensions_mut().remove()) {
            span["endTimeUnixNano"] = now().into();
            let _ = self.finished.try_send(span);
        }
    }
}

impl OpenSpan {
    fn descend_from(&mut self, trace: impl Into<Value>, parent: impl Into<Value>) {
        self.0["traceId"] = trace.into();
        self.0["parentSpanId"] = parent.into();
    }
}

impl Visit for OpenSpan {
    /// A field `traceparent` holds that header, and makes the span part of the caller's trace.
    fn record_str(&mut self, field: &Field, value: &str) {
        let is_id = |text: &str, digits| text.len() == digits && text.bytes().all(|byte| byte.is_ascii_hexdigit());
        if field.name() != "traceparent" {
            if let Some(attributes) = self.0["attributes"].as_array_mut() {
                attributes.push(attribute(field.name(), value));
            }
        } else if let [_, trace, parent, _] = value.split('-').collect::<Vec<_>>()[..]
            && is_id(trace, 32)
            && is_id(parent, 16)
        {
            self.descend_from(trace, parent);
        }
    }

    fn record_debug(&mut self, field: &Field, value: &dyn Debug) {
        self.record_str(field, &format!("{value:?}"));
    }
}

fn attribute(key: &str, value: &str) -> Value {
    json!({"key": key, "value": {"stringValue": value}})
}

fn now() -> String {
    SystemTime::now().duration_since(UNIX_EPOCH).unwrap_or_default().as_nanos().to_string()
}
