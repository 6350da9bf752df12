//! The decision log, and the same ids for the API server's audit log. The manual lists the fields, which stay stable.

use std::time::{Duration, Instant};

use futures::future::BoxFuture;
use itertools::Itertools;
use parking_lot::Mutex;
use serde_json::json;
use witgate_api::{model::Id, resources::Action};
use witgate_cluster::{Rate, Throttle};
use witgate_evaluate::{Evaluator, Finding, Lane, Review};
use witgate_webhook::{AuditAnnotations, Observer, Stage};

use super::{Audience, Decision, MESSAGE_BYTES, NAME_BYTES, Outcome, truncate};
use crate::{LogWriter, log_writer::Source};

const RATE: Rate = Rate { burst: 100, every: Duration::from_millis(100) };
/// Container runtimes split a line at 16 KiB.
const LINE_MESSAGE_BYTES: usize = 4 << 10;
/// For each outcome of one request.
const MOST_ANNOTATED: usize = 100;

/// Gives each decision its id, and logs it.
pub struct DecisionLog {
    replica: String,
    evaluator: Evaluator,
    writer: Option<LogWriter>,
    throttle: Mutex<Throttle>,
}

impl DecisionLog {
    /// Without a `writer` it makes only the audit annotations.
    pub fn new(replica: &str, evaluator: Evaluator, writer: Option<LogWriter>) -> Self {
        Self { replica: replica.to_owned(), evaluator, writer, throttle: Mutex::default() }
    }

    /// One new decision, as each audience sees it.
    pub(crate) fn views_of(&self, review: &Review, finding: &Finding) -> impl Fn(Audience) -> Decision {
        let id = new_id();
        move |audience| Decision::new(&id, &self.replica, review, finding, self.evaluator.synced_data(), audience)
    }

    /// A new decision that no policy made. Its message is witgate's own, and is the same for each audience.
    pub(crate) fn refusal(&self, review: &Review, by: Id, message: &str) -> Decision {
        let messages = vec![truncate(message, MESSAGE_BYTES)];
        Decision { messages, ..Decision::denial(&new_id(), &self.replica, review, by) }
    }

    /// Logs the decisions that object to one request, as [`Audience::Reader`] sees them. Never waits.
    pub(crate) fn write(&self, review: &Review, decisions: &[Decision]) -> AuditAnnotations {
        if let Some(writer) = &self.writer {
            self.sample(writer, review, decisions);
        }
        let annotation = |(outcome, decisions): (Outcome, Vec<&Decision>)| {
            let entry = |decision: &&Decision| json!({"id": decision.id, "policy": decision.policy.to_string()});
            (outcome.name(), json!(decisions.iter().take(MOST_ANNOTATED).map(entry).collect_vec()).to_string())
        };
        decisions.iter().into_group_map_by(|decision| decision.outcome).into_iter().map(annotation).collect()
    }

    /// A source has an allowance for each outcome, and for each owner of policies. So a tenant cannot hide a cluster
    /// policy's denial among its own policies' lines, and a `dryrun` policy hides no denial.
    fn sample(&self, writer: &LogWriter, review: &Review, decisions: &[Decision]) {
        let source = match review.namespace() {
            Some(namespace) => Source::Namespace(truncate(namespace, NAME_BYTES)),
            None => Source::User(truncate(review.user(), NAME_BYTES)),
        };
        let classes =
            decisions.iter().into_group_map_by(|decision| (decision.policy.namespace.is_some(), decision.outcome));
        for (class @ (is_tenants, _), decisions) in classes {
            // A request counts once for all of the cluster's policies, since their number is not the tenant's doing.
            for lines in decisions.chunks(if is_tenants { 1 } else { decisions.len() }) {
                let is_allowed = self.throttle.lock().allows((&source, class), &RATE, Instant::now());
                if is_allowed {
                    lines.iter().for_each(|decision| write_line(writer, &source, review, decision));
                } else {
                    writer.count_dropped(&source, lines.len());
                }
            }
        }
    }
}

/// For a server that keeps no decisions.
impl Observer for DecisionLog {
    fn before<'a>(&'a self, _: Option<Lane>, _: Option<&'a str>) -> Option<BoxFuture<'a, ()>> {
        None
    }

    fn after(&self, _: Stage, review: &Review, findings: &[Finding]) -> AuditAnnotations {
        let objecting = findings.iter().filter(|finding| finding.objects());
        let decisions = objecting.map(|finding| self.views_of(review, finding)(Audience::Reader));
        self.write(review, &decisions.collect_vec())
    }

    fn after_refusal(&self, review: &Review, by: Id, message: &str) -> AuditAnnotations {
        self.write(review, &[self.refusal(review, by, message)])
    }
}

fn new_id() -> String {
    format!("{:012x}", rand::random::<u64>() >> 16)
}

fn write_line(writer: &LogWriter, source: &Source, review: &Review, decision: &Decision) {
    let Decision { policy, .. } = decision;
    let or_empty = |text: &Option<String>| json!(text.as_deref().unwrap_or_default());
    let short = |text| json!(truncate(text, NAME_BYTES));
    let message = decision.failure.iter().chain(&decision.messages).join("; ");
    let fields = [
        ("event", json!("decision")),
        ("id", json!(decision.id)),
        ("outcome", json!(decision.outcome.name())),
        ("action", json!(decision.action.map_or("", Action::name))),
        ("policy_kind", json!(policy.kind)),
        ("policy_namespace", or_empty(&policy.namespace)),
        ("policy_name", json!(policy.name)),
        ("digest", json!(decision.digest)),
        ("user", json!(decision.user)),
        ("operation", json!(decision.operation.name())),
        ("group", short(review.group())),
        ("version", short(review.version())),
        ("kind", json!(decision.kind)),
        ("subresource", short(review.subresource())),
        ("namespace", or_empty(&decision.namespace)),
        ("name", json!(decision.name)),
        ("dry_run_request", json!(review.is_dry_run())),
        ("waiver", or_empty(&decision.waiver)),
        ("failed", json!(decision.failure.is_some())),
        ("withheld", or_empty(&decision.withheld)),
        ("message", json!(truncate(&message, LINE_MESSAGE_BYTES))),
    ];
    writer.log(source, decision.time, "witgate::decisions", &fields);
}
