//! One run of the command: the guest with its parameters, and the objects that stand for a cluster.

use std::sync::Arc;

use serde_json::Value;
use witgate_limits::Limits;
use witgate_semantics::{
    Files,
    claims::FileIndex,
    fixtures::is_fixture,
    inventory_path_of,
    kubernetes::text,
    lookup::{self, LookupLoop, Reader},
    names, request, schema,
};

use crate::{
    Result,
    bindings::{
        self, Answer, Description,
        witgate::guest::types::{GroupKind, Query},
    },
    input,
    options::Options,
    stdio,
};

pub(crate) struct Invocation {
    pub(crate) description: Description,
    pub(crate) options: Options,
    pub(crate) limits: Limits,
    /// As JSON.
    pub(crate) parameters: String,
    /// The objects on standard input.
    pub(crate) objects: Vec<Arc<Value>>,
    pub(crate) fixtures: Vec<Arc<Value>>,
    /// The objects and the fixtures together.
    pub(crate) files: Files,
    /// The keys that those hold, if the guest claims any.
    pub(crate) claims: Option<FileIndex>,
}

/// What one call of the guest gives.
pub(crate) enum Step<T> {
    Done(T),
    Needs(Vec<Query>),
}

impl Invocation {
    pub(crate) fn new(description: Description, mut options: Options) -> Result<Self> {
        check_parameters(&description, &options.parameters)?;
        let limits = Limits::default();
        let (mut fixtures, mut piped) = (std::mem::take(&mut options.fixtures), input::stdin(&limits)?);
        fixtures.extend(piped.extract_if(.., |object| is_fixture(text(&object["apiVersion"]))));
        let first_object = fixtures.len();
        let mut all: Vec<_> = fixtures.into_iter().chain(piped).map(Arc::new).collect();
        if options.namespace != "default" {
            let scopes =
                Files::new(all.iter().filter(|object| object["kind"] == "CustomResourceDefinition").map(Arc::as_ref));
            for object in all.iter_mut().filter(|object| !request::is_review(object)) {
                scopes.place(Arc::make_mut(object), &options.namespace);
            }
            if let Some(object) = &mut options.old_object {
                scopes.place(object, &options.namespace);
            }
        }
        if bindings::reads_inventory() {
            for object in &all {
                bindings::update_inventory(&inventory_path_of(object), Some(&object.to_string()))?;
            }
        }
        let files = Files::new(all.iter().map(Arc::as_ref));
        let parameters = options.parameters.to_string();
        let objects = all.split_off(first_object);
        Ok(Self { description, options, limits, parameters, objects, fixtures: all, files, claims: None })
    }

    /// Whether the guest describes itself as being for this kind.
    pub(crate) fn is_for(&self, group: &str, kind: &str) -> bool {
        self.description.kinds.is_empty() || names::is_among(group, kind, pairs(&self.description.kinds))
    }

    /// Otherwise an object of the wrong kind would pass for one that is allowed.
    pub(crate) fn warn_of_no_match(&self) {
        let kinds: Vec<_> =
            pairs(&self.description.kinds).map(|(group, kind)| names::group_kind(group, kind)).collect();
        let kinds = if kinds.is_empty() { String::new() } else { format!(": {}", kinds.join(", ")) };
        stdio::report("warning", &format!("no object is of a kind that the component is for{kinds}"));
    }

    /// Calls the guest until it needs no more lookups. `home` is the namespace of the request or the subject. An error
    /// ends a sentence that begins with the guest.
    pub(crate) fn call_guest<T>(
        &self,
        home: Option<&str>,
        requester: Option<&request::UserInfo>,
        call: impl Fn(&[Answer]) -> Result<Step<T>>,
    ) -> Result<T> {
        let reads = Some(pairs(&self.description.reads).collect());
        let reader = Reader { tenant: None, home, requester, reads, limits: &self.limits };
        let mut lookups = LookupLoop::default();
        let mut answers = Vec::new();
        let explain = |error: lookup::Error| error.to_string();
        loop {
            let queries = match call(&answers).map_err(|message| format!("failed: {message}"))? {
                Step::Done(result) => return Ok(result),
                Step::Needs(queries) => queries,
            };
            lookups.start_round(&self.limits).map_err(explain)?;
            for query in queries {
                let Query { api_version, kind, namespace, name, label_selector } = query.clone();
                let asked = lookup::Query { api_version, kind, namespace, name, label_selector };
                let Some(mut lookup) = lookups.accept(asked, &reader).map_err(explain)? else { continue };
                if lookup.is_of_objects() {
                    lookup.place(self.files.namespaced(&lookup.api_version, &lookup.kind), &reader).map_err(explain)?;
                }
                let objects =
                    self.files.find(&lookup).map_err(|cause| format!("could not look up {lookup}: {cause}"))?;
                lookups.count_answer(&objects, &self.limits).map_err(explain)?;
                answers.push(Answer { query, objects: objects.iter().map(str::to_owned).collect() });
            }
        }
    }
}

fn pairs(kinds: &[GroupKind]) -> impl Iterator<Item = (&str, &str)> {
    kinds.iter().map(|listed| (listed.group.as_str(), listed.kind.as_str()))
}

fn check_parameters(description: &Description, parameters: &Value) -> Result<()> {
    let Some(text) = &description.parameters_schema else { return Ok(()) };
    let schema = serde_json::from_str(text).map_err(|error| format!("the component's schema is not JSON: {error}"))?;
    schema::check(&schema, parameters).map_err(|faults| {
        let faults: Vec<_> = schema::below("parameters", faults).iter().map(ToString::to_string).collect();
        format!("{}; set them with --parameters, whose schema --help shows", faults.join("; "))
    })
}
