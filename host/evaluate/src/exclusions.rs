//! The requests and objects that are left alone by the policies that obey exclusions.

use witgate_api::{
    model::{Exclusions, Point},
    resources::Provenance,
};

use crate::{
    Review,
    glob::{Glob, any_matches},
    matching::Candidate,
};

/// [`Exclusions`], ready to match.
#[derive(Debug, Default)]
pub(crate) struct Excluder {
    pub(crate) given: Exclusions,
    validation: Vec<Glob>,
    mutation: Vec<Glob>,
    audit: Vec<Glob>,
    users: Vec<Glob>,
}

impl Excluder {
    pub(crate) fn new(given: Exclusions) -> Self {
        let [validation, mutation, audit, users] =
            [&given.validation, &given.mutation, &given.audit, &given.users].map(|patterns| Glob::list(patterns));
        Self { given, validation, mutation, audit, users }
    }

    pub(crate) fn excludes(&self, review: &Review, object: &Candidate, point: Point, mutating: bool) -> bool {
        // A bare `*` takes in cluster-scoped objects too.
        let namespace = object.namespace.unwrap_or_default();
        let namespaces = match point {
            Point::Test => return false,
            Point::Audit => return any_matches(&self.audit, namespace),
            // A child is mutated as a step of validating its parent.
            Point::Admission if mutating && review.provenance == Provenance::Original => &self.mutation,
            Point::Admission => &self.validation,
        };
        let labels = self.given.label.zip(object.namespace_labels.as_ref());
        any_matches(namespaces, namespace)
            || any_matches(&self.users, review.root().user())
            || labels.is_some_and(|(label, labels)| labels.contains_key(label))
    }
}
