//! Applies the declarative mutators again and again, until they leave the object as it is.

use std::{collections::VecDeque, sync::Arc, time::Instant};

use json_patch::Patch;
use serde_json::Value;
use witgate_api::model::{Change, Child, Edit, Rule};
use witgate_limits::{Limit, Limits};

use super::{edit, external};
use crate::{Failure, Finding, LoadedPolicy, PolicySet, Review, set::Matched, validate::Hearing};

type Failed<'a> = (&'a Arc<LoadedPolicy>, Failure);

/// What the mutators change in the review's object. A failure undoes them all.
pub(crate) async fn settle(hearing: Hearing<'_>, limits: &Limits) -> Result<Patch, Box<Finding>> {
    passes(hearing, limits).await.map_err(|(policy, failure)| Finding::of_failure(policy, failure, hearing).into())
}

async fn passes<'a>(hearing: Hearing<'a>, limits: &Limits) -> Result<Patch, Failed<'a>> {
    let mut review = hearing.review.without_old_object();
    let Some(mut last) = due(hearing, &review).front().map(|(matched, _)| matched.policy) else {
        return Ok(Patch::default());
    };
    let original = hearing.set.footprint.excerpt(review.object_json().unwrap_or_default().trim_start());
    let original = original.map_err(|error| (last, Failure::Rule(format!("cannot read it: {error}"))))?;
    let mut object = original.clone();
    for number in 0..=hearing.set.edit_count() {
        let before = (number > 0).then(|| object.clone());
        last = pass(hearing, &mut review, &mut object)?.unwrap_or(last);
        if object == *before.as_ref().unwrap_or(&original) {
            for (Matched { policy, .. }, edit) in due(hearing, &review) {
                if let Change::External(external) = &edit.change {
                    let asked = Box::pin(external::apply(hearing, (policy, edit, external), &mut object, limits));
                    asked.await.map_err(|failure| (policy, failure))?;
                }
            }
            return Ok(json_patch::diff(&original, &object));
        }
        if Instant::now() >= hearing.pass.deadline {
            return Err((last, limits.breach(Limit::RequestTime).into()));
        }
    }
    Err((last, Failure::Rule("is not converging: it and other mutators keep changing the object".to_owned())))
}

/// Applies each mutator that matches when its turn comes, and returns the last.
fn pass<'a>(
    hearing: Hearing<'a>,
    review: &mut Review,
    object: &mut Value,
) -> Result<Option<&'a Arc<LoadedPolicy>>, Failed<'a>> {
    let (mut queue, mut last) = (due(hearing, review), None);
    while let Some((Matched { policy, undecided }, edit)) = queue.pop_front() {
        undecided.map_or(Ok(()), |failure| Err((policy, failure)))?;
        // Of all that a match reads, a mutator can change only the labels.
        let labels = may_change_selected_label(hearing.set, edit).then(|| object["metadata"]["labels"].clone());
        edit::apply(edit, object, review.namespace()).map_err(|failure| (policy, failure))?;
        last = Some(policy);
        if labels.is_some_and(|labels| object["metadata"]["labels"] != labels) {
            let invalid = |error| (policy, Failure::Rule(format!("leaves no valid object: {error}")));
            *review = review.with_object(object).map_err(invalid)?;
            queue = due(hearing, review);
            queue.retain(|(later, _)| later.policy.id() > policy.id());
        }
    }
    Ok(last)
}

fn may_change_selected_label(set: &PolicySet, edit: &Edit) -> bool {
    edit.location.iter().enumerate().all(|(depth, step)| match (depth, &step.to) {
        (0, Child::Field(name)) => name == "metadata",
        (1, Child::Field(name)) => name == "labels",
        (2, Child::Field(key)) => set.selects_by(key),
        _ => true,
    })
}

/// The mutators that apply to `review`, in order.
fn due<'a>(Hearing { set, pass, .. }: Hearing<'a>, review: &Review) -> VecDeque<(Matched<'a>, &'a Edit)> {
    let applies = |matched: Matched<'a>| {
        let Some(Rule::Edit(edit)) = matched.policy.policy().rule() else { return None };
        let is_target = edit.targets.as_ref().is_none_or(|targets| {
            targets.iter().any(|(target, operation)| *operation == review.operation() && review.is_of(target))
        });
        (is_target && set.waiver(matched.policy, review, pass).is_none()).then_some((matched, edit))
    };
    set.edits(review, pass).into_iter().filter_map(applies).collect()
}
