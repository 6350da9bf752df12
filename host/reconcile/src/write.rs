//! The requests that bring one object to its desired form.

use kube::api::ApiResource;
use serde_json::{Value, json};
use witgate_api::model::{FieldPath, Segment, Treatment, Upkeep};

use crate::{
    Desired, Digester, Endpoint, Grant, MANAGED, Problem, Reason, Record,
    desired::bears_mark,
    fields,
    form::{Observed, additions},
    key::text,
    requests::{code, unchanged_since},
    schema::{Schemas, wants_string},
};

/// No stored object has this version. An apply that carries it creates the object or fails with a conflict, which
/// saves a read before each creation.
const ONLY_IF_ABSENT: &str = "1";
const IMMUTABLE: [&str; 5] = ["immutable", "cannot change", "may not change", "updates to", "not be changed"];

/// One object, and the means to write it.
pub(crate) struct Write<'a> {
    pub(crate) desired: &'a Desired,
    pub(crate) owner: &'a str,
    pub(crate) upkeep: &'a Upkeep,
    pub(crate) resource: &'a ApiResource,
    pub(crate) client: &'a kube::Client,
    pub(crate) schemas: &'a Schemas,
    /// The UID of the object, while another owner is passing it on.
    pub(crate) inherited: Option<&'a str>,
}

/// Why a write did not happen.
#[derive(Debug, thiserror::Error)]
pub(crate) enum Failure {
    #[error(transparent)]
    Request(#[from] kube::Error),
    #[error(transparent)]
    Other(#[from] Problem),
}

impl Failure {
    /// Whether the object was not as the request assumed.
    pub(crate) fn is_conflict(&self) -> bool {
        matches!(self, Self::Request(error) if code(error) == 409)
    }
}

impl Write<'_> {
    pub(crate) fn endpoint(&self) -> Endpoint {
        Endpoint::new(self.client.clone(), self.resource, self.desired.key.namespace.as_deref(), &self.desired.key.name)
    }

    pub(crate) async fn apply(&self, mut body: Value, dry_run: bool) -> Result<Value, Failure> {
        self.schemas.fit(self.resource, &mut body);
        match self.endpoint().apply(&body, dry_run).await {
            Err(error) if wants_string(&error) => {
                self.schemas.learn(self.client, self.resource).await?;
                self.schemas.fit(self.resource, &mut body);
                Ok(self.endpoint().apply(&body, dry_run).await?)
            }
            answer => Ok(answer?),
        }
    }

    pub(crate) async fn create(&self) -> Result<Value, Failure> {
        let mut body = self.desired.body(self.owner, None);
        body["metadata"]["resourceVersion"] = json!(ONLY_IF_ABSENT);
        self.apply(body, false).await
    }

    /// Applies over the object with `uid`. What is carried over from `live` must still be current.
    pub(crate) async fn update(&self, uid: &str, live: Option<&Value>) -> Result<Value, Failure> {
        let mut body = self.desired.body(self.owner, live);
        body["metadata"]["uid"] = json!(uid);
        if let Some(live) = live.filter(|_| self.desired.left_alone().next().is_some()) {
            body["metadata"]["resourceVersion"] = live["metadata"]["resourceVersion"].clone();
        }
        self.apply(body, false).await
    }

    /// Refuses an object that someone else made, unless adoption is on.
    pub(crate) fn may_take(&self, record: Option<&Record>, live: &Value) -> Result<(), Problem> {
        let is_ours = record.is_some_and(|record| record.applied.is_some()) || bears_mark(live, self.owner);
        if is_ours || self.upkeep.adopt || self.inherited == Some(text(&live["metadata"]["uid"])) {
            return Ok(());
        }
        let message = "it already exists, and is left alone; delete it, or set spec.adopt to take it over";
        Err(Problem::new(Reason::AlreadyExists, message))
    }

    /// The fields to remove from an object that we have applied, in an order that keeps their indices true.
    pub(crate) fn additions(&self, live: &Value, is_adopted: bool) -> Vec<FieldPath> {
        let body = self.desired.body(self.owner, Some(live));
        let mut found = additions(&self.desired.key, live, &body, self.desired.left_alone());
        let spared = self.desired.left_alone().flat_map(|path| path.find(live)).map(|(path, _)| path).collect();
        found.extend(fields::leftovers(live, self.upkeep.predecessor.as_deref().filter(|_| is_adopted), spared));
        found.sort();
        found.dedup_by(|inner, outer| outer.contains(inner));
        found.reverse();
        found
    }

    /// Makes only the writes that `live` needs. Gives the object afterwards, and the additions that were removed.
    pub(crate) async fn correct(
        &self,
        record: &Record,
        live: &Value,
        digester: &Digester,
    ) -> Result<(Value, Vec<FieldPath>), Failure> {
        let form = |object| Observed::of(&self.desired.key, object, digester).form;
        let is_known = record.uid.is_some();
        let normal =
            record.applied.filter(|_| is_known && record.has_applied(self.desired)).map(|applied| applied.form);
        let answer = match normal {
            Some(normal) if normal.own == form(live).own && live["metadata"]["labels"][MANAGED] == "true" => {
                live.clone()
            }
            _ => self.update(text(&live["metadata"]["uid"]), Some(live)).await?,
        };
        // This comes second, since the defaults that return depend on the fields that were just restored.
        let is_whole = normal.is_some_and(|normal| normal.whole == form(&answer).whole);
        let removed = if is_whole { Vec::new() } else { self.additions(&answer, !is_known) };
        let mut operations: Vec<_> =
            removed.iter().map(|path| json!({"op": "remove", "path": path.pointer()})).collect();
        if let Some(shares) = fields::sole_ownership(&answer, self.upkeep.predecessor.as_deref()).filter(|_| !is_known)
        {
            operations.push(json!({"op": "replace", "path": "/metadata/managedFields", "value": shares}));
        }
        if operations.is_empty() {
            return Ok((answer, removed));
        }
        operations.push(unchanged_since(&answer));
        Ok((self.endpoint().patch("", operations, false).await?, removed))
    }

    /// Whether the object is to be deleted for `failure`: every field at fault is named for it, and the new object
    /// would be accepted. So an edit that is merely invalid never costs the object.
    pub(crate) async fn warrants_recreation(&self, failure: &Failure) -> bool {
        let named = |field: &FieldPath| self.desired.paths(Treatment::Recreate).any(|path| covers(path, field));
        let at_fault = refused_fields(failure);
        let all_named = at_fault.iter().all(|field| field.parse().is_ok_and(|field| named(&field)));
        if at_fault.is_empty() || !all_named || !self.upkeep.may_delete(&self.resource.group, &self.resource.kind) {
            return false;
        }
        let mut body = self.desired.body(self.owner, None);
        self.schemas.fit(self.resource, &mut body);
        // Validation and admission come before the name is found to be taken.
        self.endpoint().create(&body, true).await.is_err_and(|error| code(&error) == 409)
    }

    pub(crate) fn explain(&self, failure: Failure) -> Problem {
        let fields: Vec<_> = refused_fields(&failure).into_iter().map(|field| self.desired.shown_path(field)).collect();
        let fields = fields.join(", ");
        let error = match failure {
            Failure::Request(error) => error,
            Failure::Other(problem) => return self.desired.blame(problem),
        };
        let grant = Grant::new(self.resource, Grant::KEEP);
        let mut problem = match self.desired.is_confidential() {
            true => Problem::without_values(&error, grant, self.desired.discretion.as_ref()),
            false => Problem::of_request(&error, grant),
        };
        let said = witgate_cluster::explain(&error);
        if problem.reason == Reason::Invalid && IMMUTABLE.iter().any(|words| said.contains(words)) && !fields.is_empty()
        {
            problem.reason = Reason::Immutable;
            problem.message += &format!("; delete the object, or list {fields} in spec.recreateFor");
        } else if problem.reason == Reason::Invalid {
            problem.message += "; correct the template";
        } else if said.contains("attempting to grant RBAC permissions not currently held") {
            problem = self.escalation();
        }
        self.desired.blame(problem)
    }

    /// The API server's own message lists every permission that is lacking, which can run to pages.
    fn escalation(&self) -> Problem {
        let body = self.desired.body(self.owner, None);
        let grant = match (text(&body["roleRef"]["kind"]), text(&body["roleRef"]["name"])) {
            ("", _) => Grant::new(self.resource, &["escalate"]),
            (kind, name) => Grant {
                resource: format!("{}s", kind.to_lowercase()),
                name: Some(name.to_owned())
                    .filter(|_| self.desired.discretion.as_ref().is_none_or(|own| own.allows(name))),
                ..Grant::new(self.resource, &["bind"])
            },
        };
        Problem::new(Reason::Forbidden, "it would grant permissions that its writer does not hold").needing(grant)
    }
}

fn refused_fields(failure: &Failure) -> Vec<&str> {
    let Failure::Request(kube::Error::Api(status)) = failure else { return Vec::new() };
    let causes = status.details.iter().filter(|_| status.code == 422).flat_map(|details| &details.causes);
    causes.map(|cause| cause.field.as_str()).filter(|field| !field.is_empty()).collect()
}

/// The API server names list items by index, which any selector of items stands for.
fn covers(named: &FieldPath, field: &FieldPath) -> bool {
    let same = |(a, b): (&Segment, &Segment)| {
        a == b || matches!((a, b), (Segment::Every | Segment::Item { .. }, Segment::Index(_)))
    };
    named.0.len() <= field.0.len() && named.0.iter().zip(&field.0).all(same)
}
