//! The requests that bring one object to its desired form.

use k8s_openapi::api::core::v1::Namespace;
use kube::api::ApiResource;
use serde_json::{Value, json};
use witgate_api::model::{FieldPath, Segment, Treatment, Upkeep};
use witgate_semantics::kubernetes::text;

use crate::{
    Desired, Digester, Endpoint, Grant, MANAGED, Problem, Reason, Record,
    claims::Offer,
    edits::merge_patch,
    fields,
    form::{Observed, additions},
    plan::{ExistingObject, Takeover, may_recreate, takeover},
    record::{Origin, short_uid},
    requests::{code, is_object_not_found, unchanged_since},
    schema::{Schemas, wants_string},
};

/// No stored object has this version. An apply that carries it creates the object or fails with a conflict, which
/// saves a read before each creation.
pub(crate) const ONLY_IF_ABSENT: &str = "1";
const IMMUTABLE: [&str; 5] = ["immutable", "cannot change", "may not change", "updates to", "not be changed"];

/// One object, and the means to write it.
#[derive(Clone, Copy)]
pub(crate) struct Write<'a> {
    pub(crate) desired: &'a Desired,
    pub(crate) owner: &'a str,
    pub(crate) upkeep: &'a Upkeep,
    pub(crate) resource: &'a ApiResource,
    pub(crate) client: &'a kube::Client,
    pub(crate) schemas: &'a Schemas,
    pub(crate) offer: Option<&'a Offer>,
    pub(crate) origin: Origin,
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
    /// The HTTP status of a refusal, or else 0.
    pub(crate) fn code(&self) -> u16 {
        if let Self::Request(error) = self { code(error) } else { 0 }
    }

    /// Whether the object was not as the request assumed.
    pub(crate) fn is_conflict(&self) -> bool {
        self.code() == 409
    }
}

impl Write<'_> {
    pub(crate) fn endpoint(&self) -> Endpoint {
        Endpoint::of(self.client.clone(), self.resource, &self.desired.key)
    }

    pub(crate) fn body(&self, live: Option<&Value>) -> Value {
        self.desired.body(self.owner, self.origin, live)
    }

    /// Sets the fields of an object that is someone else's.
    pub(crate) async fn edit(&self, live: &Value, mut wanted: Value, dry_run: bool) -> Result<Value, Failure> {
        self.schemas.fit(self.resource, &mut wanted);
        match patch_to(&self.endpoint(), live, &wanted, dry_run).await {
            // The cause may be a number in place of a string.
            Err(error) if [400, 422].contains(&code(&error)) => {
                let unfitted = wanted.clone();
                if self.schemas.learn(self.client, self.resource).await.is_ok() {
                    self.schemas.fit(self.resource, &mut wanted);
                }
                if wanted == unfitted {
                    return Err(error.into());
                }
                Ok(patch_to(&self.endpoint(), live, &wanted, dry_run).await?)
            }
            answer => Ok(answer?),
        }
    }

    pub(crate) async fn apply(&self, mut body: Value, dry_run: bool) -> Result<Value, Failure> {
        self.schemas.fit(self.resource, &mut body);
        let mut answer = self.endpoint().apply(&body, dry_run).await;
        if answer.as_ref().is_err_and(wants_string) {
            self.schemas.learn(self.client, self.resource).await?;
            self.schemas.fit(self.resource, &mut body);
            answer = self.endpoint().apply(&body, dry_run).await;
        }
        match answer {
            // The program that witgate replaces wrote such objects.
            Err(error) if has_repeated_keys(&error) && self.upkeep.predecessor.is_some() => {
                self.write_without_apply(body, dry_run).await
            }
            answer => Ok(answer?),
        }
    }

    /// Writes an object in which two items of a list have the same key, such as two variables of one name in `env`.
    ///
    /// Server-side apply refuses that, and any other write accepts it. Such an object has no applied fields, so its
    /// normal form is all of its content, and a field that the template drops stays.
    async fn write_without_apply(&self, mut body: Value, dry_run: bool) -> Result<Value, Failure> {
        let endpoint = self.endpoint();
        if body["metadata"]["resourceVersion"] == ONLY_IF_ABSENT {
            body["metadata"]["resourceVersion"] = Value::Null;
            return Ok(endpoint.create(&body, dry_run).await?);
        }
        let mut answer = match endpoint.merge_whole(&body, dry_run).await {
            Err(error) if is_object_not_found(&error) && body["metadata"]["uid"].is_null() => {
                endpoint.create(&body, dry_run).await?
            }
            answer => answer?,
        };
        // The fields that an earlier form applied would hide a change to the list.
        if !dry_run {
            return self.disown_fields(answer).await;
        }
        answer["metadata"]["managedFields"] = fields::without_ours(&answer);
        Ok(answer)
    }

    pub(crate) async fn create(&self) -> Result<Value, Failure> {
        let mut body = self.body(None);
        body["metadata"]["resourceVersion"] = json!(ONLY_IF_ABSENT);
        self.apply(body, false).await
    }

    /// Applies over the object with `uid`. What is carried over from `live` must still be current.
    pub(crate) async fn update(&self, uid: &str, live: Option<&Value>) -> Result<Value, Failure> {
        let mut body = self.body(live);
        body["metadata"]["uid"] = json!(uid);
        let carries_over = self.desired.leaves_fields_alone() || self.desired.joins_pull_secrets(self.origin);
        if carries_over && let Some(live) = live {
            body["metadata"]["resourceVersion"] = live["metadata"]["resourceVersion"].clone();
        }
        self.apply(body, false).await
    }

    /// Refuses an object that someone else made, unless adoption is on. `reader` may read Namespaces.
    pub(crate) async fn take(&self, record: &Record, live: &Value, reader: kube::Client) -> Result<Takeover, Failure> {
        let Self { owner, upkeep, offer, .. } = *self;
        let mut found =
            ExistingObject { live, record, owner, upkeep, offer, is_in_scope: record.key.namespace.is_none() };
        // A cache may still hold an earlier namespace of that name.
        if let (None, Some(namespace), Some(scope)) = (takeover(&found), &record.key.namespace, &record.scope) {
            let current = kube::Api::<Namespace>::all(reader).get_metadata(namespace).await?;
            found.is_in_scope = current.metadata.uid.is_some_and(|uid| short_uid(&uid) == *scope);
        }
        let message = "it already exists, and is left alone; delete it, or set spec.adopt to take it over";
        Ok(takeover(&found).ok_or_else(|| Problem::new(Reason::AlreadyExists, message))?)
    }

    /// Gives up the ownership of what witgate wrote for another template, so that the next apply does not remove it.
    pub(crate) async fn disown_fields(&self, live: Value) -> Result<Value, Failure> {
        if fields::ours(&live).is_none() {
            return Ok(live);
        }
        let disown = json!({"op": "replace", "path": "/metadata/managedFields", "value": fields::without_ours(&live)});
        Ok(self.endpoint().patch("", vec![disown, unchanged_since(&live)], false).await?)
    }

    /// The fields to remove from an object that we have applied, in an order that keeps their indices true.
    pub(crate) fn additions(&self, live: &Value, is_adopted: bool) -> Vec<FieldPath> {
        let exempt = self.desired.left_alone_in(live);
        let mut found = additions(&self.desired.key, live, &self.body(Some(live)), &exempt);
        let predecessor = self.upkeep.predecessor.as_deref().filter(|_| is_adopted);
        found.extend(fields::predecessor_fields(live, predecessor, exempt));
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
            Some(normal) if normal.owned == form(live).owned && live["metadata"]["labels"][MANAGED] == "true" => {
                live.clone()
            }
            _ => self.update(text(&live["metadata"]["uid"]), Some(live)).await?,
        };
        // This comes second, since the defaults that return depend on the fields that were just restored.
        let is_whole = normal.is_some_and(|normal| normal.whole == form(&answer).whole);
        let removed = if is_whole { Vec::new() } else { self.additions(&answer, !is_known) };
        let mut operations: Vec<_> =
            removed.iter().map(|path| json!({"op": "remove", "path": path.pointer()})).collect();
        if (!is_known || fields::is_copied_over(&answer))
            && let Some(entries) = fields::sole_ownership(&answer, self.upkeep.predecessor.as_deref())
        {
            operations.push(json!({"op": "replace", "path": "/metadata/managedFields", "value": entries}));
        }
        if operations.is_empty() {
            return Ok((answer, removed));
        }
        operations.push(unchanged_since(&answer));
        Ok((self.endpoint().patch("", operations, false).await?, removed))
    }

    /// Whether the object is to be deleted and created again: `recreateFor` names every refused field, and the new
    /// object would be accepted. So an invalid edit never deletes the object.
    pub(crate) async fn warrants_recreation(&self, failure: &Failure) -> bool {
        let named = |field: &FieldPath| self.desired.paths(Treatment::Recreate).any(|path| covers(path, field));
        let at_fault = refused_fields(failure);
        let all_named = at_fault.iter().all(|field| field.parse().is_ok_and(|field| named(&field)));
        if at_fault.is_empty() || !all_named || !may_recreate(&self.desired.key, self.origin, self.upkeep) {
            return false;
        }
        let mut body = self.body(None);
        self.schemas.fit(self.resource, &mut body);
        // Validation and admission come before the name is found to be taken.
        self.endpoint().create(&body, true).await.is_err_and(|error| code(&error) == 409)
    }

    pub(crate) fn explain(&self, failure: Failure) -> Problem {
        let fields: Vec<_> = refused_fields(&failure).into_iter().map(|field| self.desired.shown_path(field)).collect();
        let fields = fields.join(", ");
        let error = match failure {
            Failure::Request(error) => error,
            Failure::Other(problem) => return self.desired.name_in(problem),
        };
        let mut grant = Grant::new(self.resource, Grant::verbs_for(self.desired.ownership));
        if self.desired.has_status {
            grant.resource = format!("{0}, {0}/status", grant.resource);
        }
        let mut problem = if self.desired.is_confidential() {
            Problem::without_values(&error, grant, self.desired.public_words.as_ref())
        } else {
            Problem::of_request(&error, grant)
        };
        let said = witgate_cluster::explain(&error);
        if problem.reason == Reason::Invalid && IMMUTABLE.iter().any(|words| said.contains(words)) && !fields.is_empty()
        {
            problem.reason = Reason::Immutable;
            let recreate_for = self.upkeep.names.recreate_for;
            problem.message += &match (self.desired.ownership.is_objects(), self.origin) {
                (false, _) => "; correct the template".to_owned(),
                (true, Origin::Adopted) => {
                    format!("; delete the object, or list {fields} in {recreate_for} and set spec.deleteAdopted")
                }
                (true, _) => format!("; delete the object, or list {fields} in {recreate_for}"),
            };
        } else if has_repeated_keys(&error) {
            problem.message += "; merge the items of that list that have the same key into one";
        } else if problem.reason == Reason::Invalid {
            problem.message += "; correct the template";
        } else if said.contains("attempting to grant RBAC permissions not currently held") {
            problem = self.escalation();
        }
        self.desired.name_in(problem)
    }

    /// The API server's own message lists every permission that is lacking, which can run to pages.
    fn escalation(&self) -> Problem {
        let body = self.body(None);
        let (kind, name) = (text(&body["roleRef"]["kind"]), text(&body["roleRef"]["name"]));
        let mut grant = Grant::new(self.resource, &["escalate"]);
        if !kind.is_empty() {
            let is_public = self.desired.public_words.as_ref().is_none_or(|words| words.allows(name));
            let name = is_public.then(|| name.to_owned());
            grant = Grant { resource: format!("{}s", kind.to_lowercase()), verbs: &["bind"], name, ..grant };
        }
        Problem::new(Reason::Forbidden, "it would grant permissions that its writer does not hold").needing(grant)
    }
}

/// Changes `live` into `wanted`, unless someone else has changed it meanwhile.
pub(crate) async fn patch_to(endpoint: &Endpoint, live: &Value, wanted: &Value, dry_run: bool) -> kube::Result<Value> {
    let mut patch = merge_patch(live, wanted);
    let status = patch.as_object_mut().and_then(|patch| patch.remove("status"));
    let based_on = |mut patch: Value, live: &Value| {
        patch["metadata"]["resourceVersion"] = live["metadata"]["resourceVersion"].clone();
        patch
    };
    let mut answer =
        if patch == json!({}) { live.clone() } else { endpoint.merge("", &based_on(patch, live), dry_run).await? };
    let Some(status) = status else { return Ok(answer) };
    let patch = based_on(json!({"status": status}), &answer);
    let mut with_status = match endpoint.merge("/status", &patch, dry_run).await {
        // The status of some custom kinds is a field like any other.
        Err(error) if code(&error) == 404 => endpoint.merge("", &patch, dry_run).await?,
        answer => answer?,
    };
    if !dry_run {
        return Ok(with_status);
    }
    answer["status"] = with_status["status"].take();
    Ok(answer)
}

/// The API server gives no structured cause for this refusal.
fn has_repeated_keys(error: &kube::Error) -> bool {
    let kube::Error::Api(status) = error else { return false };
    status.code == 500 && status.message.contains("duplicate entries for key")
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
