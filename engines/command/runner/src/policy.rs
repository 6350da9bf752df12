//! Takes each object the way that an API server would: mutation first, then validation.

use std::sync::Arc;

use serde_json::{Value, json};
use witgate_semantics::{
    GROUP,
    kubernetes::Plugins,
    objects::describe,
    patch,
    request::{Object, Request, is_review},
};

use crate::{
    Result,
    bindings::{
        self, ReviewStep,
        witgate::guest::types::{Verdict, Violation},
    },
    claims,
    invocation::{Invocation, Step},
    request::Submission,
    stdio::{self, plain},
    workloads,
};

/// What the policy made of one object.
pub(crate) struct Judged<'a> {
    pub(crate) object: &'a Value,
    /// Whether the policy is for its kind, or for one that it leads to.
    pub(crate) matched: bool,
    pub(crate) patched: Option<Value>,
    pub(crate) violations: Vec<Violation>,
    pub(crate) failure: Option<String>,
}

/// Prints the results, and says whether all objects are allowed.
pub(crate) fn judge_all(invocation: &Invocation) -> Result<bool> {
    let plugins = Plugins::new(
        invocation.fixtures.iter().chain(&invocation.objects).map(Arc::as_ref),
        &invocation.options.namespace,
    );
    let mut all = Vec::new();
    for object in &invocation.objects {
        let named = |cause| format!("{}: {cause}", describe(object).trim());
        let submission = Submission::new(object, invocation).map_err(named)?;
        let mut judged = Judged::new(invocation, &submission, |_| {});
        if invocation.options.expands && submission.request.writes() && !is_review(object) {
            workloads::judge_implied(invocation, &plugins, &mut judged).map_err(named)?;
        }
        all.push(judged);
    }
    if !all.iter().any(|one| one.matched) {
        invocation.warn_of_no_match();
    }
    let is_allowed = all.iter().all(Judged::is_allowed);
    let output = if invocation.options.as_json {
        format!("{:#}\n", all.iter().map(Judged::to_json).collect::<Value>())
    } else if is_allowed && invocation.description.mutates {
        let objects = all.iter().map(|one| witgate_yaml::to_string(one.patched.as_ref().unwrap_or(one.object)));
        objects.collect::<Vec<_>>().join("---\n")
    } else {
        all.iter().flat_map(Judged::lines).collect()
    };
    stdio::print(&output).map(|()| is_allowed)
}

fn review(invocation: &Invocation, request: &Request, object: Option<&str>) -> Result<Verdict> {
    let input = request.to_json(object, true);
    let mut verdict = invocation.call_guest(request.namespace(), Some(&request.envelope.user_info), |answers| {
        Ok(match bindings::review(&input, &invocation.parameters, answers)? {
            ReviewStep::Done(verdict) => Step::Done(verdict),
            ReviewStep::Needs(queries) => Step::Needs(queries),
        })
    })?;
    verdict.violations.sort_by(|a, b| a.message.cmp(&b.message));
    Ok(verdict)
}

impl<'a> Judged<'a> {
    /// `store` is what the API server does to an object after a patch.
    pub(crate) fn new(invocation: &Invocation, submission: &Submission<'a>, store: impl Fn(&mut Value)) -> Self {
        Self::with(invocation, submission, Some(&store))
    }

    /// As in the validating stage, where a patch has no effect.
    pub(crate) fn without_patch(invocation: &Invocation, submission: &Submission<'a>) -> Self {
        Self::with(invocation, submission, None)
    }

    fn with(invocation: &Invocation, submission: &Submission<'a>, store: Option<&dyn Fn(&mut Value)>) -> Self {
        let matches = |Object { group, kind, .. }: &Object| {
            // As in a cluster, witgate's own kinds are judged only by a policy that names their group.
            let is_named = || invocation.description.kinds.iter().any(|kind| kind.group == GROUP);
            invocation.is_for(group, kind) && (group != GROUP || is_named())
        };
        let Submission { request, subject: object } = submission;
        let matched = request.objects().any(matches);
        let mut judged = Self { object, matched, patched: None, violations: Vec::new(), failure: None };
        if matched {
            let (reviewed, claimed) = (judged.evaluate(invocation, request, store), judged.claim(invocation, request));
            judged.failure = reviewed.and(claimed).err().map(|failure| format!("the policy {failure}"));
        }
        judged
    }

    /// An error ends a sentence that begins with the policy.
    fn evaluate(
        &mut self,
        invocation: &Invocation,
        request: &Request,
        store: Option<&dyn Fn(&mut Value)>,
    ) -> Result<()> {
        let original = request.object_json();
        let patchable = original.filter(|_| invocation.description.mutates && request.writes()).zip(store);
        let has_stages = bindings::set_stage(patchable.is_some());
        let Verdict { violations, patch } = review(invocation, request, original)?;
        self.violations = violations;
        if patch.is_some() && !invocation.description.mutates {
            return Err(patch::Error::Refused(patch::NOT_A_MUTATOR.to_owned()).to_string());
        }
        let Some((original, store)) = patchable else { return Ok(()) };
        if let Some(patch) = patch {
            self.patched =
                patch::apply(original, &patch, false, &invocation.limits).map_err(|error| error.to_string())?;
            self.patched.iter_mut().for_each(store);
        }
        if has_stages || self.patched.is_some() {
            // Only what it says of the final object counts.
            let patched = self.patched.as_ref().map(Value::to_string);
            bindings::set_stage(false);
            self.violations.clear();
            self.violations = review(invocation, request, Some(patched.as_deref().unwrap_or(original)))?.violations;
        }
        Ok(())
    }

    /// Adds a violation for each key of the final object that clashes.
    fn claim(&mut self, invocation: &Invocation, request: &Request) -> Result<()> {
        let clashes = claims::clashes(invocation, request, self.patched.as_ref().map(Value::to_string))?;
        self.violations.extend(clashes.into_iter().map(|message| Violation { message, details: None }));
        self.violations.sort_by(|a, b| a.message.cmp(&b.message));
        Ok(())
    }

    pub(crate) fn is_allowed(&self) -> bool {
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
