//! PolicyWaivers: whom they exempt, and from which violations.

use std::time::SystemTime;

use kube::ResourceExt;
use regex::{Regex, RegexBuilder};
use witgate_api::{
    model::Id,
    resources::{InvalidSpec, PolicyRef, PolicyWaiver, WorkloadRef},
};

use crate::{
    Finding, Glob, LoadedPolicy, Review, finding::is_cel_error, glob, matching::check_globs, validate::Evaluation,
    workloads::Workload,
};

/// What one pattern may compile to, in bytes.
const LARGEST_PATTERN: usize = 1 << 20;

/// A [`PolicyWaiver`], checked and ready to match.
#[derive(Clone, Debug, PartialEq)]
pub struct Waiver {
    pub(crate) name: String,
    pub(crate) policies: Vec<Id>,
    expires: SystemTime,
    pub(crate) namespaces: Vec<String>,
    pub(crate) users: Vec<String>,
    pub(crate) workloads: Vec<WorkloadRef>,
    pub(crate) messages: Vec<Pattern>,
}

#[derive(Clone, Debug)]
pub(crate) struct Pattern {
    pub(crate) given: String,
    regex: Regex,
}

impl Pattern {
    fn new((index, pattern): (usize, &String)) -> Result<Self, InvalidSpec> {
        let field = || format!("spec.messages[{index}]");
        let invalid = |cause: &str| InvalidSpec::new(field(), format!("is not a regular expression: {cause}"));
        let translated = witgate_go_regex::translate(pattern).map_err(|error| invalid(&error.to_string()))?;
        let built = RegexBuilder::new(&translated).size_limit(LARGEST_PATTERN).build();
        // The lines before the last quote the translation, which the user did not write.
        let cause = |error: regex::Error| {
            invalid(error.to_string().lines().last().unwrap_or_default().trim_start_matches("error: "))
        };
        let regex = built.map_err(cause)?;
        // Such as `^` or `root|`, where a template has left out a value.
        if regex.is_match("") {
            return Err(InvalidSpec::new(field(), "matches an empty message; to match every message, write .+"));
        }
        Ok(Self { given: pattern.clone(), regex })
    }
}

impl PartialEq for Pattern {
    fn eq(&self, other: &Self) -> bool {
        self.given == other.given
    }
}

impl Waiver {
    pub fn new(waiver: &PolicyWaiver) -> Result<Self, InvalidSpec> {
        let spec = &waiver.spec;
        if spec.namespaces.is_empty() && spec.users.is_empty() && spec.workloads.is_empty() {
            return Err(InvalidSpec::new("spec", "set at least one of namespaces, workloads and users"));
        }
        if spec.messages.as_ref().is_some_and(Vec::is_empty) {
            return Err(InvalidSpec::new("spec.messages", "is empty; to waive the whole policy, leave it out"));
        }
        check_globs("spec.namespaces", &spec.namespaces)?;
        check_globs("spec.users", &spec.users)?;
        let id = |PolicyRef { kind, namespace, name }: &PolicyRef| {
            let usual = if namespace.is_some() { "WasmPolicy" } else { "ClusterWasmPolicy" };
            Id { kind: kind.as_deref().unwrap_or(usual).to_owned(), namespace: namespace.clone(), name: name.clone() }
        };
        Ok(Self {
            name: waiver.name_any(),
            policies: spec.policies.iter().map(id).collect(),
            expires: spec.expires.0.into(),
            namespaces: spec.namespaces.clone(),
            users: spec.users.clone(),
            workloads: spec.workloads.clone(),
            messages: spec.messages.iter().flatten().enumerate().map(Pattern::new).collect::<Result<_, _>>()?,
        })
    }

    pub fn policies(&self) -> &[Id] {
        &self.policies
    }

    pub fn expires(&self) -> SystemTime {
        self.expires
    }

    /// Whether it takes away all that a policy does, failures and patches included.
    pub(crate) fn is_whole(&self) -> bool {
        self.messages.is_empty()
    }

    pub(crate) fn covers_message(&self, message: &str) -> bool {
        self.is_whole() || !is_cel_error(message) && self.messages.iter().any(|pattern| pattern.regex.is_match(message))
    }

    /// Whether it names `review`, or the review that it was expanded from.
    pub(crate) fn applies_to(&self, policy: &LoadedPolicy, review: &Review, now: SystemTime) -> bool {
        self.covers(policy, review, now) || self.covers(policy, review.root(), now)
    }

    fn covers(&self, policy: &LoadedPolicy, review: &Review, now: SystemTime) -> bool {
        let is_object = |workload: &WorkloadRef| {
            // `generateName` counts only while there is no name, or any object could claim it.
            let is_unnamed = review.objects().all(|object| object.name.is_empty() && !object.generate_name.is_empty());
            let matches = if is_unnamed { glob::matches_generated } else { glob::matches };
            workload.kind.as_deref().is_none_or(|kind| kind == review.kind() || Some(kind) == review.parent_kind())
                && matches(&workload.name, review.name())
        };
        self.covers_user(review) && self.covers_if(review, now, is_object)
            || review.workloads.as_ref().is_some_and(|workloads| !workloads.is_edited)
                && self.covers_workloads_of(policy, review, now)
    }

    /// Whether it names a workload that the review's object was made of.
    pub(crate) fn covers_workloads_of(&self, policy: &LoadedPolicy, review: &Review, now: SystemTime) -> bool {
        let mut owners = review.workloads.iter().flat_map(|workloads| &workloads.owners);
        !self.workloads.is_empty()
            && owners.any(|Workload { group, kind, name, .. }| {
                let is_named = |workload: &WorkloadRef| {
                    workload.kind.as_ref().is_none_or(|named| named == kind) && glob::matches(&workload.name, name)
                };
                // A controller acts under its own name. Who wrote the workload was checked if the policy judges that too.
                (self.covers_user(review) || policy.matcher.covers(group, kind))
                    && self.covers_if(review, now, is_named)
            })
    }

    fn covers_user(&self, review: &Review) -> bool {
        self.users.is_empty() || Glob::any_matches(&self.users, review.user())
    }

    fn covers_if(&self, review: &Review, now: SystemTime, is_named: impl Fn(&WorkloadRef) -> bool) -> bool {
        let namespace = review.namespace().unwrap_or_default();
        let is_workload = |workload: &WorkloadRef| glob::matches(&workload.namespace, namespace) && is_named(workload);
        now < self.expires
            && (self.namespaces.is_empty() || !namespace.is_empty() && Glob::any_matches(&self.namespaces, namespace))
            && (self.workloads.is_empty() || self.workloads.iter().any(is_workload))
    }
}

impl Evaluation<'_> {
    /// Moves the violations that a waiver's `messages` cover into a finding of their own, one for each waiver.
    pub(crate) fn waive_messages(self, finding: &mut Finding) -> Vec<Finding> {
        let mut waived = Vec::new();
        for waiver in self.set.waivers_of(finding.policy.id()).iter().filter(|waiver| !waiver.is_whole()) {
            if finding.has_unwaived_violations() && waiver.applies_to(&finding.policy, self.review, self.options.now) {
                let part = finding.split_off(|message| waiver.covers_message(message));
                waived.extend(part.map(|part| Finding { waiver: Some(waiver.name.clone()), ..part }));
            }
        }
        waived
    }
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;

    #[test]
    fn an_empty_value_does_not_widen_a_waiver() {
        let waiver = |messages: Value| {
            let spec = json!({"policies": [], "users": ["a"], "expires": "2030-01-31T00:00:00Z", "messages": messages});
            Waiver::new(&PolicyWaiver::new("w", serde_json::from_value(spec).unwrap()))
        };
        for messages in [json!([]), Value::Null, json!([""]), json!(["root", "^"]), json!(["root|"])] {
            assert!(waiver(messages).unwrap_err().to_string().starts_with("spec.messages"));
        }
        assert!(!waiver(json!([".+"])).unwrap().is_whole());
    }
}
