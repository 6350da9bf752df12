//! Judges what Kubernetes' controllers would make of a workload, as `witgate test` does.

use std::collections::VecDeque;

use serde_json::Value;
use witgate_semantics::kubernetes::{self, Plugins, text};

use crate::{Result, invocation::Invocation, policy::Judged, request::Submission};

/// Adds to `workload` what the policy says of the first implied object that it objects to. It would say the same of
/// the others.
pub(crate) fn judge_implied(invocation: &Invocation, plugins: &Plugins, workload: &mut Judged) -> Result<()> {
    let mut stored = workload.patched.as_ref().unwrap_or(workload.object).clone();
    kubernetes::fill_defaults(&mut stored);
    kubernetes::prepare_for_create(&mut stored);
    let mut waiting = VecDeque::from(kubernetes::children(&stored));
    while let Some(child) = waiting.pop_front().filter(|_| workload.is_allowed()) {
        let (user, mut object) = (child.creator(), child.object);
        let namespace = Some(text(&object["metadata"]["namespace"])).filter(|name| !name.is_empty());
        object["metadata"]["namespace"] = namespace.unwrap_or(&invocation.options.namespace).into();
        let store = |object: &mut Value| {
            kubernetes::fill_defaults(object);
            plugins.admit(object);
        };
        store(&mut object);
        // True of each kind that a controller makes.
        let plural = format!("{}s", text(&object["kind"]).to_ascii_lowercase());
        let mut failure = None;
        if invocation.description.mutates {
            let review = kubernetes::creation(&object, &plural, &user);
            let mutated = Judged::new(invocation, &Submission::of_review(&review, invocation)?, store);
            object = mutated.patched.unwrap_or(object);
            failure = mutated.failure;
        }
        kubernetes::prepare_for_create(&mut object);
        let review = kubernetes::creation(&object, &plural, &user);
        let implied = Judged::without_patch(invocation, &Submission::of_review(&review, invocation)?);

        let mark = |message: &str| format!("[Implied {}] {message}", text(&object["kind"]));
        workload.matched |= implied.matched;
        workload.failure = failure.or(implied.failure).as_deref().map(mark);
        workload.violations = implied.violations;
        for violation in &mut workload.violations {
            violation.message = mark(&violation.message);
        }
        waiting.extend(kubernetes::children(&object));
    }
    Ok(())
}
