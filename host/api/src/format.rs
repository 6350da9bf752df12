//! How the kinds of another project join witgate: one table of kinds, and their translation into the model.
//!
//! Everything here is a pure function of objects, so files and a cluster get the same answers.

mod mistakes;

use std::sync::Arc;

use kube::{api::ApiResource, core::GroupVersionKind};
pub use mistakes::{Mistakes, misspelt};
use serde_json::{Value, json};
use witgate_semantics::{Packed, kubernetes::type_of};

use crate::{
    GROUP,
    columns::Column,
    model::{Policy, Settings, Template},
    resources::{self, InvalidSpec},
    schema::suggest,
};

/// The annotation of an exported policy that has never loaded. It holds the cause.
pub const UNLOADED: &str = "export.witgate.dev/unloaded";

/// The policies or templates of another project. A value holds the format's settings.
pub trait Format: Send + Sync {
    /// The project, as messages name it.
    fn name(&self) -> &'static str;

    /// A word in the project's API groups, by which a misspelt group is recognised.
    fn keyword(&self) -> &'static str;

    /// What all of the project's API groups end in. `None` if it shares a group with other projects.
    fn domain(&self) -> Option<&'static str> {
        None
    }

    /// A kind comes before the kinds that need it.
    fn kinds(&self) -> Vec<&'static Kind>;

    /// Adds what the schema lets pass in one of the format's objects, and no author meant.
    fn find_mistakes(&self, object: &Value, mistakes: &mut Mistakes);

    /// Whether no rule is lost if `key` comes twice in a map of an object in `group`.
    fn may_repeat(&self, _group: &str, _key: &str) -> bool {
        false
    }

    /// Translates those of `objects` that are of the format's kinds. A fault comes before those that it causes.
    fn translate(&self, objects: &[&Packed]) -> Vec<Translation>;

    /// What the format's configuration among `objects` asks for. An error has the index of its object.
    fn settings(&self, _objects: &[&Packed]) -> Result<Settings, (usize, Vec<InvalidSpec>)> {
        Ok(Settings::default())
    }
}

/// A row in the table of kinds, which files, the guard, `status` and `export` all read.
#[derive(Debug, PartialEq, Eq)]
pub struct Kind {
    pub group: &'static str,
    /// Empty for a row that stands for every kind of its group.
    pub name: &'static str,
    pub plural: &'static str,
    /// The versions that a cluster serves, the stored one first. If it is empty, any version passes.
    pub versions: &'static [&'static str],
    /// The version that a message recommends.
    pub recommended: &'static str,
    pub role: Role,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Role {
    Policy,
    Template,
    /// Code or configuration that the format's policies need.
    Support,
    /// witgate knows the name, and does not read the kind.
    Unread,
}

impl Kind {
    pub fn is(&self, group: &str, name: &str) -> bool {
        self.group == group && (self.name.is_empty() || self.name == name)
    }

    /// The resource in its stored version.
    pub fn resource(&self) -> ApiResource {
        let version = self.versions.first().unwrap_or(&self.recommended);
        ApiResource::from_gvk_with_plural(&GroupVersionKind::gvk(self.group, version, self.name), self.plural)
    }

    pub fn crd_name(&self) -> String {
        format!("{}.{}", self.plural, self.group)
    }

    /// The kind's CRD, without its type and metadata. `schema` gives the schema of a version.
    pub fn crd(&self, scope: &str, columns: &[Column], schema: impl Fn(&str) -> Value) -> Value {
        let version = |name: &&str| {
            json!({
                "name": name,
                "served": true,
                "storage": *name == self.versions[0],
                "subresources": {"status": {}},
                "schema": {"openAPIV3Schema": schema(name)},
                "additionalPrinterColumns": columns,
            })
        };
        json!({"spec": {
            "group": self.group,
            "names": {"kind": self.name, "plural": self.plural, "singular": self.name.to_lowercase()},
            "scope": scope,
            "versions": self.versions.iter().map(version).collect::<Value>(),
        }})
    }
}

/// What one object of a file means.
pub struct Translation {
    /// The index of the object.
    pub object: usize,
    pub result: Result<Meaning, Invalid>,
}

pub enum Meaning {
    /// A policy, and the index of the object that holds its code.
    Policy(Policy, usize),
    /// A template, and warnings about it.
    Template(Template, Vec<InvalidSpec>),
    /// Code that must load even if no policy uses it.
    Code(Policy),
}

#[derive(Debug)]
pub struct Invalid {
    pub faults: Vec<InvalidSpec>,
    /// Whether a value breaks the schema of parameters, which is what a suite's `invalid: true` expects.
    pub breaks_schema: bool,
}

impl From<Vec<InvalidSpec>> for Invalid {
    fn from(faults: Vec<InvalidSpec>) -> Self {
        Self { faults, breaks_schema: false }
    }
}

/// witgate's own kinds, and those of some formats.
#[derive(Clone)]
pub struct Formats {
    formats: Vec<Arc<dyn Format>>,
    /// Each with the index of its format, or `None` for witgate's own.
    kinds: Vec<(&'static Kind, Option<usize>)>,
}

/// witgate's own kinds alone.
impl Default for Formats {
    fn default() -> Self {
        Self::new(Vec::new())
    }
}

impl Formats {
    pub fn new(formats: Vec<Arc<dyn Format>>) -> Self {
        let mut kinds: Vec<_> = resources::KINDS.iter().map(|kind| (kind, None)).collect();
        for (index, format) in formats.iter().enumerate() {
            kinds.extend(format.kinds().into_iter().map(|kind| (kind, Some(index))));
        }
        Self { formats, kinds }
    }

    pub fn iter(&self) -> impl Iterator<Item = &dyn Format> {
        self.formats.iter().map(Arc::as_ref)
    }

    pub fn kinds(&self) -> impl Iterator<Item = &'static Kind> + Clone {
        self.kinds.iter().map(|(kind, _)| *kind)
    }

    pub fn role(&self, group: &str, kind: &str) -> Option<Role> {
        self.kinds().find(|known| known.is(group, kind)).map(|known| known.role)
    }

    /// The other project that a kind belongs to.
    pub fn of(&self, group: &str, kind: &str) -> Option<&dyn Format> {
        let (_, index) = self.kinds.iter().find(|(known, _)| known.is(group, kind))?;
        Some(&*self.formats[(*index)?])
    }

    /// Whether the objects of a kind configure witgate, as opposed to being checked by it.
    pub fn is_configuration(&self, group: &str, kind: &str) -> bool {
        self.owns_group(group) || matches!(self.role(group, kind), Some(Role::Policy | Role::Support))
    }

    /// Whether every kind of `group` is witgate's or one format's.
    fn owns_group(&self, group: &str) -> bool {
        group == GROUP || self.iter().filter_map(Format::domain).any(|domain| group.ends_with(domain))
    }

    /// The mistakes in an object of any kind.
    pub fn mistakes(&self, object: &Value) -> Mistakes {
        let (group, kind) = type_of(object);
        let mut mistakes = Mistakes::in_witgate_kind(object);
        if let Some(format) = self.of(group, kind) {
            format.find_mistakes(object, &mut mistakes);
        }
        mistakes
    }

    /// Refuses a type that was meant as one of the known kinds, and is not. A policy with one would check nothing.
    pub fn check_type(&self, api_version: &str, kind: &str) -> Result<(), InvalidSpec> {
        let (group, version) = api_version.split_once('/').unwrap_or((api_version, ""));
        let same_name = self.kinds().find(|known| !known.name.is_empty() && known.name.eq_ignore_ascii_case(kind));
        let expected = |Kind { group, recommended, .. }: &Kind| {
            Err(InvalidSpec::new("apiVersion", format!("expected {group}/{recommended} for {kind}")))
        };
        let in_group = self.kinds().filter(|known| known.group == group);
        if let Some(first) = in_group.clone().next() {
            if version.is_empty() || group == GROUP && version != first.recommended {
                return expected(first);
            }
            if let Some(Kind { versions, .. }) = in_group.clone().find(|known| known.is(group, kind)) {
                if versions.is_empty() || versions.contains(&version) {
                    return Ok(());
                }
                let served = versions.join(" or ");
                let problem = format!("expected {group}/{served}; no cluster serves {kind} in {version}");
                return Err(InvalidSpec::new("apiVersion", problem));
            }
            let names: Vec<_> = in_group.map(|known| known.name).collect();
            // Other projects may have kinds in the same group.
            if !self.owns_group(group) && misspelling_of(kind, &names).is_none() {
                return Ok(());
            }
            return match same_name {
                Some(meant) if meant.group != group => expected(meant),
                _ => Err(InvalidSpec::new("kind", format!("unknown kind{}", suggest(kind, names)))),
            };
        }
        // A group without a dot is built in, and has none of these kinds. A kubeconfig is a `v1` Config.
        let is_built_in = !group.contains('.') && kind != "Config";
        let is_unmistakable = || UNMISTAKABLE.iter().any(|name| name.eq_ignore_ascii_case(kind));
        let names_a_project = || {
            let mut keywords = self.iter().map(Format::keyword).chain(["witgate"]);
            keywords.any(|keyword| group.to_ascii_lowercase().contains(keyword))
        };
        let near_group = || self.kinds().find(|known| misspelling_of(group, &[known.group]).is_some());
        match same_name.filter(|_| is_built_in || is_unmistakable() || names_a_project()).or_else(near_group) {
            Some(meant) => expected(meant),
            None if self.owns_group(group) => {
                let groups = self.kinds().map(|known| known.group);
                Err(InvalidSpec::new("apiVersion", format!("unknown group{}", suggest(group, groups))))
            }
            None => Ok(()),
        }
    }
}

/// Kinds that no other project has, whatever group they are given.
const UNMISTAKABLE: [&str; 5] =
    ["WasmPolicy", "ClusterWasmPolicy", "WasmTemplate", "ClusterWasmTemplate", "PolicyWaiver"];

/// The known word that `word` differs from only in case or by a typing error.
pub fn misspelling_of<'a>(word: &str, known: &[&'a str]) -> Option<&'a str> {
    let is_near = |candidate: &&str| {
        let edits = if candidate.len() < 8 { 1 } else { 2 };
        candidate.len().abs_diff(word.len()) <= edits
            && strsim::osa_distance(&candidate.to_ascii_lowercase(), &word.to_ascii_lowercase()) <= edits
    };
    known.iter().copied().find(is_near).filter(|_| !known.contains(&word))
}
