//! Takes each object the way that an API server would: mutation first, then validation.

use serde_json::{Value, json};
use witgate_semantics::{GROUP, objects::describe, patch, request::Operation};

use crate::{
    Result,
    bindings::{
        self, ReviewStep,
        witgate::guest::types::{Verdict, Violation},
    },
    request::Request,
    scene::{Scene, Step},
    stdio::{self, plain},
};

/// What the policy made of one object.
struct Judged<'a> {
    object: &'a Value,
    /// Whether the policy is for its kind.
    matched: bool,
    patched: Option<Value>,
    violations: Vec<Violation>,
    failure: Option<String>,
}

/// Prints the results, and says whether all objects are allowed.
pub(crate) fn judge_all(scene: &Scene) -> Result<bool> {
    let judge = |object| {
        let request = Request::new(object, scene).map_err(|cause| format!("{}: {cause}", describe(object).trim()))?;
        Ok(judge(scene, &request))
    };
    let all: Vec<Judged> = scene.objects.iter().map(|object| judge(object)).collect::<Result<_>>()?;
    if !all.iter().any(|one| one.matched) {
        scene.warn_of_no_match();
    }
    let is_allowed = all.iter().all(Judged::is_allowed);
    let output = if scene.options.as_json {
        format!("{:#}\n", all.iter().map(Judged::to_json).collect::<Value>())
    } else if is_allowed && scene.description.mutates {
        let objects = all.iter().map(|one| witgate_yaml::to_string(one.patched.as_ref().unwrap_or(one.object)));
        objects.collect::<Vec<_>>().join("---\n")
    } else {
        all.iter().flat_map(Judged::lines).collect()
    };
    stdio::print(&output).map(|()| is_allowed)
}

fn judge<'a>(scene: &Scene, request: &Request<'a>) -> Judged<'a> {
    let matches = |object| {
        let own = request.kind_of(object);
        // As in a cluster, witgate's own kinds are judged only by a policy that names their group.
        let is_named = || scene.description.kinds.iter().any(|kind| kind.group == GROUP);
        scene.is_for(&own.group, &own.kind) && (own.group != GROUP || is_named())
    };
    let (object, matched) = (request.subject(), request.objects().any(matches));
    let mut judged = Judged { object, matched, patched: None, violations: Vec::new(), failure: None };
    if matched {
        judged.failure = judged.hear(scene, request).err().map(|failure| format!("the policy {failure}"));
    }
    judged
}

fn review(scene: &Scene, request: &Request, object: Option<&str>) -> Result<Verdict> {
    let input = request.to_json(object);
    let mut verdict = scene.converse(request.namespace(), |answers| {
        Ok(match bindings::review(&input, &scene.parameters, answers)? {
            ReviewStep::Done(verdict) => Step::Done(verdict),
            ReviewStep::Needs(queries) => Step::Needs(queries),
        })
    })?;
    verdict.violations.sort_by(|a, b| a.message.cmp(&b.message));
    Ok(verdict)
}

impl Judged<'_> {
    /// An error ends a sentence that begins with the policy.
    fn hear(&mut self, scene: &Scene, request: &Request) -> Result<()> {
        let original = request.object.map(Value::to_string);
        let Verdict { violations, patch } = review(scene, request, original.as_deref())?;
        self.violations = violations;
        let Some(patch) = patch else { return Ok(()) };
        if !scene.description.mutates {
            return Err(patch::Error::Refused(patch::NOT_A_MUTATOR.to_owned()).to_string());
        }
        let Some(original) = original.filter(|_| matches!(request.operation, Operation::Create | Operation::Update))
        else {
            return Ok(());
        };
        let applied = patch::apply(&original, &patch, false, &scene.limits, || false);
        let Some(patched) = applied.map_err(|error| error.to_string())? else { return Ok(()) };
        let text = patched.to_string();
        patch::check_growth(&original, &text, &scene.limits).map_err(|error| error.to_string())?;
        // Only what it says of the final object counts.
        (self.patched, self.violations) = (Some(patched), Vec::new());
        self.violations = review(scene, request, Some(&text))?.violations;
        Ok(())
    }

    fn is_allowed(&self) -> bool {
        self.violations.is_empty() && self.failure.is_none()
    }

    fn lines(&self) -> impl Iterator<Item = String> {
        let messages = self.violations.iter().map(|violation| &violation.message).chain(&self.failure);
        messages.map(|message| format!("{}: {}\n", describe(self.object), plain(message)))
    }

    fn to_json(&self) -> Value {
        let violation = |Violation { message, details }: &Violation| {
            let details = details.as_ref().and_then(|text| serde_json::from_str::<Value>(text).ok());
            json!({"message": message, "details": details})
        };
        json!({
            "object": describe(self.object),
            "matched": self.matched,
            "allowed": self.is_allowed(),
            "violations": self.violations.iter().map(violation).collect::<Value>(),
            "failure": self.failure,
            "patched": self.patched,
        })
    }
}
