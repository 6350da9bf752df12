use k8s_openapi::apimachinery::pkg::apis::meta::v1::LabelSelector;
use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::{FieldPath, Id, Principal, Source};
use crate::resources::{DeletionPolicy, ForEach, Ownership};

/// A guest bound to parameters and to the subjects that it renders for.
#[derive(Clone, Debug, PartialEq)]
pub struct Template {
    pub id: Id,
    pub source: Source,
    /// Always an object.
    pub parameters: Value,
    pub for_each: ForEach,
    /// The names of subjects that are never selected. Each may start or end with `*`.
    pub skipped: Vec<String>,
    pub companion: Option<Companion>,
    pub service_account: Option<String>,
    /// Whether output may be cluster-scoped or lie outside the subject's namespace. Never true for a tenant.
    pub other_namespaces: bool,
    pub upkeep: Upkeep,
}

/// A cluster-scoped object that must belong to a subject for it to get any objects, as an Identity belongs to a User.
#[derive(Clone, Debug, PartialEq)]
pub struct Companion {
    pub api_version: &'static str,
    pub kind: &'static str,
    /// The subject's field that lists the names of the candidates. Where it lists none, every object is one.
    pub listed_in: &'static str,
    /// The companion's field that holds the subject's `uid` and `name`.
    pub reference: &'static str,
    /// A field of the companion, and the text that it must hold.
    pub equals: Option<(&'static str, String)>,
    /// The companion's map that `selector` must match.
    pub selected_field: &'static str,
    pub selector: Option<LabelSelector>,
    /// Where the selector was written, for messages.
    pub selector_origin: &'static str,
}

impl Template {
    pub fn principal(&self) -> Principal {
        Principal { owner: self.id.owner(), service_account: self.service_account.clone() }
    }
}

/// The kinds, by group, whose deletion takes data or other objects with it.
pub const PROTECTED_KINDS: [(&str, &str); 4] = [
    ("", "Namespace"),
    ("", "PersistentVolume"),
    ("", "PersistentVolumeClaim"),
    ("apiextensions.k8s.io", "CustomResourceDefinition"),
];

/// How generated objects are kept in place.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Upkeep {
    pub ownership: Ownership,
    /// Whether an object that already exists may be taken over.
    pub adopt: bool,
    /// Whether an object that was taken over may be deleted, like one that was created.
    pub delete_adopted: bool,
    /// The field manager of whatever wrote the objects before. What it left in an adopted object, and the template
    /// does not set, is removed. What it wrote counts as created.
    pub predecessor: Option<String>,
    pub deletion: DeletionPolicy,
    /// Those of [`PROTECTED_KINDS`] that may be deleted.
    pub deletable: Vec<String>,
    /// Deletions within a minute that need no acknowledgement, in place of the default rule.
    pub prune_limit: Option<u32>,
    pub fields: Vec<FieldRule>,
    pub names: &'static FieldNames,
}

/// How messages name the settings of a template, which differs from kind to kind.
#[derive(Debug, PartialEq, Eq)]
pub struct FieldNames {
    /// What a problem with the subjects is about.
    pub subjects: &'static str,
    /// What to narrow, so that fewer subjects are selected.
    pub selectors: &'static str,
    pub label_selector: &'static str,
    pub annotation_selector: &'static str,
    pub ignore: &'static str,
    pub recreate_for: &'static str,
    pub allow_deletion_of: &'static str,
    /// What to do if the ServiceAccount does not exist.
    pub missing_account: &'static str,
}

impl FieldNames {
    pub const WITGATE: Self = Self {
        subjects: "spec.forEach",
        selectors: "spec.forEach",
        label_selector: "spec.forEach.labelSelector",
        annotation_selector: "spec.forEach.annotationSelector",
        ignore: "spec.ignore",
        recreate_for: "spec.recreateFor",
        allow_deletion_of: "spec.allowDeletionOf",
        missing_account: "create it, or change spec.serviceAccountName",
    };
}

impl Default for &FieldNames {
    fn default() -> Self {
        &FieldNames::WITGATE
    }
}

/// Special treatment for one field.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct FieldRule {
    /// Without one, it holds for every kind.
    pub kind: Option<String>,
    /// Without one, it holds for every name.
    pub name: Option<String>,
    /// The position of the source's file whose objects it holds for. Without one, it holds for all.
    pub file: Option<usize>,
    pub path: FieldPath,
    pub treatment: Treatment,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Treatment {
    /// Written when the object is created, and then left to others.
    SetOnce,
    /// Left to others from the start.
    Ignore,
    /// Immutable, and worth deleting and creating the object for.
    Recreate,
}

impl Upkeep {
    pub fn may_delete(&self, group: &str, kind: &str) -> bool {
        !PROTECTED_KINDS.contains(&(group, kind)) || self.deletable.iter().any(|listed| listed == kind)
    }

    /// The rules that hold for one object.
    pub fn rules_for<'a>(&'a self, kind: &'a str, name: &'a str, file: usize) -> impl Iterator<Item = &'a FieldRule> {
        let allows = |wanted: &Option<String>, given| wanted.as_deref().is_none_or(|wanted| wanted == given);
        self.fields.iter().filter(move |rule| {
            allows(&rule.kind, kind) && allows(&rule.name, name) && rule.file.is_none_or(|wanted| wanted == file)
        })
    }
}
