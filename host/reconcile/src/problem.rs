//! What went wrong, with its fix, in words that are fit for a status, and how soon to try again.

use std::{fmt, time::Duration};

use kube::{api::ApiResource, core::Status};
use tokio::time::Instant;
use witgate_api::resources::Ownership;
use witgate_cluster::{DiscoveryError, WatchError, explain};

use crate::{ObjectKey, desired::PublicWords, requests::names_object};

/// The kinds of problem, the most fundamental first. The names are the reasons of conditions and Events.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub enum Reason {
    InvalidSpec,
    LoadFailed,
    MissingServiceAccount,
    MissingKind,
    Forbidden,
    /// Output that is its own input, and so keeps changing.
    Feedback,
    RenderFailed,
    /// The object can never be stored as it is.
    Invalid,
    Immutable,
    /// The API server or one of its admission plugins turned the object down, for now.
    Refused,
    AlreadyExists,
    /// Something else already generates the object.
    Claimed,
    /// Another writer keeps undoing repairs.
    Contested,
    PruneHeld,
    /// The webhook is not sent the Pods that a required template has to hold.
    NotEnforced,
    /// An object whose fields are to be set does not exist yet.
    Waiting,
    /// A request failed for a cause that should pass.
    Unavailable,
}

impl Reason {
    pub fn name(self) -> &'static str {
        match self {
            Self::InvalidSpec => "InvalidSpec",
            Self::LoadFailed => "LoadFailed",
            Self::MissingServiceAccount => "MissingServiceAccount",
            Self::MissingKind => "MissingKind",
            Self::Forbidden => "Forbidden",
            Self::Feedback => "Feedback",
            Self::RenderFailed => "RenderFailed",
            Self::Invalid => "Invalid",
            Self::Immutable => "Immutable",
            Self::Refused => "Refused",
            Self::AlreadyExists => "AlreadyExists",
            Self::Claimed => "Claimed",
            Self::Contested => "Contested",
            Self::PruneHeld => "PruneHeld",
            Self::NotEnforced => "NotEnforced",
            Self::Waiting => "Waiting",
            Self::Unavailable => "Unavailable",
        }
    }
}

/// A rule of a Role that would remove a problem.
#[derive(Clone, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct Grant {
    pub group: String,
    pub resource: String,
    pub verbs: &'static [&'static str],
    /// Without a name, the rule covers all objects.
    pub name: Option<String>,
}

impl Grant {
    pub const READ: &[&str] = &["get", "list", "watch"];
    pub const KEEP: &[&str] = &["get", "list", "watch", "create", "patch", "delete"];

    /// For the objects of a template.
    pub(crate) fn verbs_for(ownership: Ownership) -> &'static [&'static str] {
        match ownership {
            Ownership::Objects => Self::KEEP,
            Ownership::Fields => &["get", "list", "watch", "patch"],
            Ownership::Once => &["create", "patch"],
        }
    }

    pub fn new(resource: &ApiResource, verbs: &'static [&'static str]) -> Self {
        Self { group: resource.group.clone(), resource: resource.plural.clone(), verbs, name: None }
    }
}

/// As YAML.
impl fmt::Display for Grant {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { group, resource, verbs, name } = self;
        let names = name.as_deref().map(|name| format!("resourceNames: [{}], ", serde_json::Value::from(name)));
        let names = names.unwrap_or_default();
        let verbs = verbs.join(", ");
        write!(f, r#"{{apiGroups: ["{group}"], resources: [{resource}], {names}verbs: [{verbs}]}}"#)
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Hash, PartialOrd, Ord, thiserror::Error)]
#[error("{message}")]
pub struct Problem {
    pub reason: Reason,
    pub message: String,
    pub grant: Option<Box<Grant>>,
    /// The generated object that has the problem, as `apiVersion/Kind/namespace/name`.
    pub object: Option<Box<str>>,
}

impl Problem {
    pub fn new(reason: Reason, message: impl Into<String>) -> Self {
        Self { reason, message: message.into(), grant: None, object: None }
    }

    /// A failed request of witgate's own, which no user can fix.
    pub fn unavailable(error: kube::Error) -> Self {
        Self::new(Reason::Unavailable, explain(&error))
    }

    /// Names what the problem is with.
    pub fn about(self, what: impl fmt::Display) -> Self {
        Self { message: format!("{what}: {}", self.message), ..self }
    }

    pub(crate) fn of_object(self, api_version: &str, shown: &ObjectKey) -> Self {
        let ObjectKey { kind, namespace, name, .. } = shown;
        let object = format!("{api_version}/{kind}/{}/{name}", namespace.as_deref().unwrap_or_default());
        Self { object: Some(object.into()), ..self.about(shown) }
    }

    /// Adds the rule that would fix the problem, if the problem is a missing right.
    pub fn needing(self, grant: Grant) -> Self {
        Self { grant: (self.reason == Reason::Forbidden).then(|| grant.into()), ..self }
    }

    /// A failed request that needed `grant`.
    pub fn of_request(error: &kube::Error, grant: Grant) -> Self {
        let reason = match error {
            kube::Error::Api(status) => classify(status),
            kube::Error::HttpError(_) | kube::Error::BuildRequest(_) => Reason::Invalid,
            _ => Reason::Unavailable,
        };
        Self::new(reason, explain(error)).needing(grant)
    }

    /// As [`Self::of_request`], without the parts of the API server's message that may quote a value. With
    /// `public_words`, names may be such values too.
    pub(crate) fn without_values(error: &kube::Error, grant: Grant, public_words: Option<&PublicWords>) -> Self {
        let problem = Self::of_request(error, grant);
        let kube::Error::Api(status) = error else { return problem };
        match (problem.reason, public_words) {
            (Reason::Forbidden, Some(_)) => return Self { message: "its writer lacks a right".to_owned(), ..problem },
            (Reason::Forbidden | Reason::MissingKind, _) => return problem,
            _ => {}
        }
        let shown = |field: &str| public_words.map_or_else(|| field.to_owned(), |words| words.path(field));
        let causes = status.details.iter().flat_map(|details| &details.causes).filter(|cause| !cause.field.is_empty());
        let mut parts: Vec<_> = causes.map(|cause| format!("{}: {}", shown(&cause.field), cause.reason)).collect();
        if is_from_admission(status)
            && let Some((webhook, _)) = status.message.split_once(" denied the request")
        {
            parts.push(format!("denied by {webhook}"));
        }
        parts.push("the details are withheld, since they may quote a Secret".to_owned());
        Self { message: format!("the API server answered {}; {}", status.code, parts.join("; ")), ..problem }
    }
}

impl From<DiscoveryError> for Problem {
    fn from(error: DiscoveryError) -> Self {
        let missing = matches!(error, DiscoveryError::MissingKind { .. });
        Self::new(if missing { Reason::MissingKind } else { Reason::Unavailable }, error.to_string())
    }
}

impl From<WatchError> for Problem {
    fn from(error: WatchError) -> Self {
        let grant = Grant { name: error.target.name.clone(), ..Grant::new(&error.target.resource, Grant::READ) };
        Self::new(error.refusal.as_deref().map_or(Reason::Unavailable, classify), error.to_string()).needing(grant)
    }
}

fn is_from_admission(status: &Status) -> bool {
    status.message.starts_with("admission webhook") || status.message.contains("ValidatingAdmissionPolicy")
}

/// The API server gives no structured cause for most of these, and answers 500 to an object that does not fit its
/// schema.
fn classify(status: &Status) -> Reason {
    let says = |words| status.message.contains(words);
    match status.code {
        _ if is_from_admission(status) => Reason::Refused,
        403 if says("is forbidden: User \"") => Reason::Forbidden,
        404 if !names_object(status) => Reason::MissingKind,
        403..=405 => Reason::Refused,
        // An address or a port that is taken may be free later.
        422 if says("already allocated") => Reason::Refused,
        400 | 413 | 415 | 422 => Reason::Invalid,
        500 if says("failed to create typed patch") || says("too large") || says("ResourceExhausted") => {
            Reason::Invalid
        }
        500 if says("failed to convert") || says("cannot unmarshal") || says("quantities must") => Reason::Invalid,
        _ => Reason::Unavailable,
    }
}

/// Repairs of one object that are made at once, before backing off.
const PROMPT_REPAIRS: u32 = 5;
const SLOWEST_REPAIR: Duration = Duration::from_secs(30);
/// Longer than the slowest repair, so that repairs stay slow while another writer keeps undoing them.
const RESET_AFTER: Duration = Duration::from_secs(90);

fn doubling(first: Duration, times: u32, most: Duration) -> Duration {
    first.saturating_mul(1 << times.min(16)).min(most)
}

/// The wait after a failure that came `earlier` times before it.
pub fn retry_delay(reason: Reason, earlier: u32) -> Duration {
    let seconds = Duration::from_secs;
    match reason {
        Reason::Unavailable => doubling(Duration::from_millis(250), earlier, seconds(10)),
        // Only a new schema or a new template helps, and the latter is seen at once.
        Reason::Invalid | Reason::Immutable => seconds(600),
        _ => doubling(seconds(1), earlier, seconds(20)),
    }
}

/// The repairs of one object. It never gives up, or editing a quota often enough would defeat it.
#[derive(Clone, Debug, Default)]
pub(crate) struct Repairs {
    count: u32,
    last: Option<Instant>,
}

impl Repairs {
    /// When the next repair may be made, unless that is now.
    pub(crate) fn wait_until(&self, now: Instant) -> Option<Instant> {
        let beyond = self.count.checked_sub(PROMPT_REPAIRS)?;
        Some(self.last? + doubling(Duration::from_secs(2), beyond, SLOWEST_REPAIR)).filter(|due| *due > now)
    }

    pub(crate) fn record(&mut self, now: Instant) {
        let recent = self.last.is_some_and(|last| now < last + RESET_AFTER);
        *self = Self { count: if recent { self.count.saturating_add(1) } else { 1 }, last: Some(now) };
    }

    /// Until when a conflict with another writer is reported, if there is one.
    pub(crate) fn contested_until(&self, now: Instant) -> Option<Instant> {
        Some(self.last? + SLOWEST_REPAIR).filter(|until| self.count >= PROMPT_REPAIRS && *until > now)
    }
}

#[cfg(test)]
mod tests {
    use k8s_openapi::api::core::v1::Secret;

    use super::*;

    fn failure(code: u16, message: &str) -> (kube::Error, Grant) {
        let status = Status::failure(message, "").with_code(code).boxed();
        (kube::Error::Api(status), Grant::new(&ApiResource::erase::<Secret>(&()), Grant::READ))
    }

    #[test]
    fn only_a_missing_right_names_a_rule_to_grant() {
        let (error, grant) = failure(403, r#"secrets is forbidden: User "x" cannot list resource "secrets""#);
        let rule = Problem::of_request(&error, grant).grant.unwrap().to_string();
        assert_eq!(rule, r#"{apiGroups: [""], resources: [secrets], verbs: [get, list, watch]}"#);
        let (error, grant) = failure(403, r#"secrets "a" is forbidden: exceeded quota"#);
        assert_eq!(Problem::of_request(&error, grant).grant, None);
    }

    #[test]
    fn a_denial_of_a_secret_names_the_webhook_but_not_what_it_quoted() {
        let (error, grant) = failure(400, r#"admission webhook "w" denied the request: hunter2 is too short"#);
        let Problem { reason, message, .. } = Problem::without_values(&error, grant, None);
        assert_eq!(reason, Reason::Refused);
        assert!(message.contains(r#"admission webhook "w""#) && !message.contains("hunter2"), "{message}");
    }

    #[test]
    fn an_opponent_that_never_rests_gets_few_repairs_but_one_at_least_every_half_minute() {
        let (mut repairs, start) = (Repairs::default(), Instant::now());
        let mut made = Vec::new();
        for tick in 0..6000 {
            let now = start + Duration::from_millis(100 * tick);
            if repairs.wait_until(now).is_none() {
                repairs.record(now);
                made.push(now - start);
            }
        }
        assert_eq!(made.iter().filter(|at| at.as_secs() < 60).count(), 9);
        assert!(made.windows(2).all(|pair| pair[1] - pair[0] <= SLOWEST_REPAIR));
        assert!(repairs.contested_until(start + Duration::from_secs(600)).is_some());
    }

    #[test]
    fn occasional_edits_are_no_fight() {
        let (mut repairs, mut now) = (Repairs::default(), Instant::now());
        for _ in 0..20 {
            now += RESET_AFTER;
            repairs.record(now);
            assert_eq!((repairs.wait_until(now), repairs.contested_until(now)), (None, None));
        }
    }
}
