//! A policy's patch, from its mutations, as a MutatingAdmissionPolicy would change the object.

mod configuration;
mod draft;
pub(crate) mod json;
mod operations;
mod schema;

use cel::common::types::{CelMap, CelString};
use draft::Draft;
use json_patch::PatchOperation;
use schema::Schema;
use witgate_engine_kit::Lookups;
use witgate_semantics::{kubernetes::needs_no_defaults, patch::overlap};

use crate::{
    fault::Fault,
    interpret::Interpreter,
    library::{answers::Objects, authorizer},
    policy::{Mutation, PatchType, Policy},
    request::Request,
    value::{self, Value},
    verdict,
};

/// Why a mutation has no effect.
enum Failure {
    /// `failurePolicy: Ignore` drops this one mutation.
    Ignorable(String),
    Fatal(String),
}

impl From<String> for Failure {
    fn from(cause: String) -> Self {
        Self::Ignorable(cause)
    }
}

/// The JSON Patch of all mutations together. Each sees the object that those before it have left, with its defaults.
pub(crate) fn patch(policy: &Policy, request: &Request, lookups: &Lookups<Objects>) -> Result<Option<String>, String> {
    // A deletion has nothing to patch.
    if policy.mutations.is_empty() || request.object.downcast_ref::<CelMap>().is_none() {
        return Ok(None);
    }
    if let Err(failure) = verdict::check_conditions(policy, &Interpreter::new(policy, request)) {
        return failure.map_or(Ok(None), Err);
    }
    let (mut operations, mut patched) = (Vec::new(), None);
    for (at, mutation) in policy.mutations.iter().enumerate() {
        let current = patched.as_ref().unwrap_or(request);
        let mut draft = match run(policy, mutation, current, lookups) {
            Ok(draft) => draft,
            Err(Failure::Ignorable(cause)) if policy.ignores_errors && !authorizer::lacked_user(&cause) => continue,
            Err(Failure::Ignorable(cause) | Failure::Fatal(cause)) => return Err(format!("mutations[{at}]: {cause}")),
        };
        if at + 1 < policy.mutations.len() && !draft.operations.is_empty() {
            patched = Some(request.with_object(draft.object()?.clone()));
        }
        operations.append(&mut draft.operations);
    }
    (!operations.is_empty()).then(|| serde_json::to_string(&operations).map_err(|error| error.to_string())).transpose()
}

fn run(policy: &Policy, mutation: &Mutation, request: &Request, lookups: &Lookups<Objects>) -> Result<Draft, Failure> {
    let interpreter = Interpreter::new(policy, request);
    let result = interpreter.value(&mutation.expression.tree, None).map_err(|Fault(cause)| cause.into_owned())?;
    let [api_version, kind] = ["apiVersion", "kind"].map(|name| text_at(&request.object, name));
    let find_schema = || Schema::find(api_version, kind, lookups).map_err(Failure::Fatal);
    let mut draft = Draft::of(request.object.clone());
    let schema = match mutation.patch_type {
        PatchType::ApplyConfiguration => {
            let unknown = || {
                Failure::Fatal(format!(
                    "an ApplyConfiguration needs the schema of {kind} in {api_version}, and no CustomResourceDefinition \
                     gives one; among files, add that definition"
                ))
            };
            let schema = find_schema()?.ok_or_else(unknown)?;
            configuration::merge(&mut draft, &*result, &schema)?;
            Some(schema)
        }
        PatchType::JSONPatch => {
            if !operations::apply(&mut draft, &*result)? || draft.operations.is_empty() {
                return Ok(Draft::of(request.object.clone()));
            }
            let schema = find_schema()?;
            if let Some(Schema::BuiltIn(of_object)) = schema {
                operations::check_result(&mut draft, of_object).map_err(Failure::Fatal)?;
            }
            schema
        }
    };
    if let Some(schema) = schema {
        fill_defaults(&mut draft, &request.object, &schema)?;
    }
    Ok(draft)
}

fn text_at<'a>(object: &'a Value, name: &str) -> &'a str {
    value::child(&**object, name).and_then(|found| found.downcast_ref::<CelString>()).map_or("", CelString::inner)
}

/// Adds the defaults that follow from the draft's operations, for the mutations after it to see.
///
/// The API server fills in its own once it has the patch. So an object from a file is not given those that it lacked
/// before, and nothing that another version of Kubernetes has put there is taken away.
fn fill_defaults(draft: &mut Draft, before: &Value, schema: &Schema) -> Result<(), String> {
    let is_complete = |operation: &PatchOperation| {
        let value = draft::value_of(operation).filter(|_| matches!(schema, Schema::BuiltIn(_)));
        value.is_some_and(|value| needs_no_defaults(operation.path().as_str(), value))
    };
    if draft.operations.iter().all(is_complete) {
        return Ok(());
    }
    let lacking = |object: &Value| {
        let given = json::of(&**object)?;
        let mut filled = given.clone();
        schema.fill_defaults(&mut filled);
        Ok::<_, String>(json_patch::diff(&given, &filled).0)
    };
    let mut defaults = lacking(draft.object()?)?;
    let is_in_written = |default: &PatchOperation| {
        let path = default.path().as_str();
        let mut written = draft.operations.iter().filter(|operation| draft::value_of(operation).is_some());
        written.any(|operation| operation.path().len() <= path.len() && overlap(operation.path().as_str(), path))
    };
    if !defaults.iter().all(is_in_written) {
        let earlier = lacking(before)?;
        // What was written may have moved since, with an item put into a list before it.
        let is_new = |default: &PatchOperation| draft::value_of(default).is_some() && !earlier.contains(default);
        defaults.retain(|default| is_in_written(default) || is_new(default));
    }
    draft.operations.append(&mut defaults);
    Ok(())
}
