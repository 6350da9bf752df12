//! Applies the declarative mutators again and again, until they leave the object as it is.

use std::{
    collections::{BTreeSet, VecDeque},
    sync::Arc,
    time::Instant,
};

use json_patch::Patch;
use serde_json::Value;
use witgate_api::model::{Change, Child, Edit, External, OnFailure};
use witgate_semantics::provider::ProviderAnswer;

use super::{apply_edit, edit::walk};
use crate::{Failure, Freshness, LoadedPolicy, Lookup, PolicySet, Review, set::Matched, validate::Evaluation};

type Failed<'a> = (&'a Arc<LoadedPolicy>, Failure);

impl<'a> Evaluation<'a> {
    /// What the mutators change in the review's object. A failure undoes them all.
    pub(crate) async fn apply_edits(self) -> Result<Patch, Failed<'a>> {
        let mut review = self.review.without_old_object();
        let Some(mut last) = self.edits_for(&review).front().map(|(matched, _)| matched.policy) else {
            return Ok(Patch::default());
        };
        let original = self.set.footprint.excerpt(review.object_json().unwrap_or_default().trim_start());
        let original = original.map_err(|error| (last, Failure::Rule(format!("cannot read it: {error}"))))?;
        let mut object = original.clone();
        for round in 0..=self.set.edit_count() {
            let before = (round > 0).then(|| object.clone());
            last = self.apply_each(&mut review, &mut object)?.unwrap_or(last);
            if object == *before.as_ref().unwrap_or(&original) {
                for (Matched { policy, .. }, edit) in self.edits_for(&review) {
                    if let Change::External(external) = &edit.change {
                        let asked = Box::pin(self.ask_provider(policy, edit, external, &mut object));
                        asked.await.map_err(|failure| (policy, failure))?;
                    }
                }
                return Ok(json_patch::diff(&original, &object));
            }
            if Instant::now() >= self.options.deadline {
                return Err((last, self.evaluator.out_of_time()));
            }
        }
        Err((last, Failure::Rule("is not converging: it and other mutators keep changing the object".to_owned())))
    }

    /// Applies each mutator that matches when it is next in order, and returns the last.
    fn apply_each(self, review: &mut Review, object: &mut Value) -> Result<Option<&'a Arc<LoadedPolicy>>, Failed<'a>> {
        let mut queue = self.edits_for(review);
        let mut last = None;
        while let Some((Matched { policy, undecided }, edit)) = queue.pop_front() {
            if let Some(failure) = undecided {
                return Err((policy, failure));
            }
            // Of all that a match reads, a mutator can change only the labels.
            let labels = may_change_selected_label(self.set, edit).then(|| object["metadata"]["labels"].clone());
            apply_edit(edit, object, review.namespace()).map_err(|failure| (policy, failure))?;
            last = Some(policy);
            if labels.is_some_and(|labels| object["metadata"]["labels"] != labels) {
                let invalid = |error| (policy, Failure::Rule(format!("leaves no valid object: {error}")));
                *review = review.with_object(object).map_err(invalid)?;
                queue = self.edits_for(review);
                queue.retain(|(later, _)| later.policy.id() > policy.id());
            }
        }
        Ok(last)
    }

    /// The mutators that apply to `review`, in order.
    fn edits_for(self, review: &Review) -> VecDeque<(Matched<'a>, &'a Edit)> {
        let applies = |matched: Matched<'a>| {
            let edit = matched.policy.policy().edit()?;
            let is_target = edit.targets.as_ref().is_none_or(|targets| {
                targets.iter().any(|(target, operation)| *operation == review.operation() && review.is_of(target))
            });
            (is_target && self.set.waiver(matched.policy, review, self.options).is_none()).then_some((matched, edit))
        };
        self.set.edits(review, self.options).into_iter().filter_map(applies).collect()
    }

    /// Has a provider fill in the values of a mutator with `externalData`, once the others change nothing more.
    /// One request asks about all the places that the location leads to.
    async fn ask_provider(
        self,
        policy: &LoadedPolicy,
        edit: &Edit,
        external: &External,
        object: &mut Value,
    ) -> Result<(), Failure> {
        let Self { evaluator, review, options, world, .. } = self;
        let key_of = |value: &Value| match value.as_str() {
            _ if external.of_user => Ok(review.root().user().to_owned()),
            Some(text) => Ok(text.to_owned()),
            None => Err(Failure::Rule("needs a string at its location, to ask its provider about".to_owned())),
        };
        let mut keys = BTreeSet::new();
        walk(edit, &edit.change, &mut object.clone(), &mut |value| {
            keys.insert(key_of(value)?);
            Ok(None)
        })?;
        if keys.is_empty() {
            return Ok(());
        }
        let lookup = Lookup::of_provider(&external.provider, Vec::from_iter(keys));
        let asking = world.lookup(&policy.guest.principal, &lookup, Freshness::now());
        let answer = match tokio::time::timeout_at(options.deadline.into(), asking).await {
            Ok(Ok(objects)) => ProviderAnswer::from_objects(&objects).ok_or_else(|| "there is no answer".to_owned()),
            Ok(Err(cause)) => Err(cause.to_string()),
            Err(_) => Err(evaluator.out_of_time().to_string()),
        };
        walk(edit, &edit.change, object, &mut |value| {
            let key = key_of(value)?;
            let answered = answer.as_ref().map_err(String::as_str).and_then(|answer| value_of(answer, &key));
            match (answered, &external.on_failure) {
                (Ok(new), _) => Ok(Some(new.clone())),
                (Err(_), OnFailure::Ignore) => Ok(None),
                (Err(_), OnFailure::Use(default)) => Ok(Some(default.as_str().into())),
                (Err(cause), OnFailure::Fail) => {
                    Err(Failure::Rule(format!("got no value from the provider {}: {cause}", external.provider)))
                }
            }
        })
    }
}

fn may_change_selected_label(set: &PolicySet, edit: &Edit) -> bool {
    edit.location.iter().enumerate().all(|(depth, step)| match (depth, &step.to) {
        (0, Child::Field(name)) => name == "metadata",
        (1, Child::Field(name)) => name == "labels",
        (2, Child::Field(key)) => set.selects_by(key),
        _ => true,
    })
}

fn value_of<'a>(answer: &'a ProviderAnswer, key: &str) -> Result<&'a Value, &'a str> {
    if !answer.system_error.is_empty() {
        return Err(&answer.system_error);
    }
    if let Some((_, error)) = answer.errors.iter().find(|(asked, _)| asked == key) {
        return Err(error);
    }
    if !answer.idempotent {
        return Err("its response is not marked idempotent");
    }
    answer.responses.iter().find(|(asked, _)| asked == key).map(|(_, value)| value).ok_or("its response lacks a key")
}
