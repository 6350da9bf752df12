//! The Kubernetes objects in a file's documents.

use std::{fmt::Display, path::PathBuf, sync::Arc};

use serde_json::{Value, json};
use witgate_api::{
    GROUP,
    format::{Formats, Role},
};
use witgate_semantics::{
    Packed,
    kubernetes::{PLUGIN_KINDS, text},
    request::is_review,
};
use witgate_yaml::{Cause, Document, Error as YamlError};

use crate::{Error, File, Found, Site, pieces};

/// Warnings are placed by a scan of the text, so their number is bounded.
const WARNINGS_PER_FILE: usize = 10;

/// An object with an `apiVersion` and a `kind`.
#[derive(Clone, Debug)]
pub struct Manifest {
    pub value: Packed,
    pub site: Site,
}

/// Objects, and warnings about them.
#[derive(Clone, Debug, Default)]
pub struct Manifests {
    pub objects: Vec<Manifest>,
    pub warnings: Vec<Error>,
    /// The `.wasm` files among the paths, unread.
    pub components: Vec<Found>,
    /// The directories among and below the paths.
    pub directories: Vec<PathBuf>,
}

impl FromIterator<Self> for Manifests {
    fn from_iter<I: IntoIterator<Item = Self>>(parts: I) -> Self {
        let mut all = Self::default();
        for part in parts {
            all.objects.extend(part.objects);
            all.warnings.extend(part.warnings);
            all.components.extend(part.components);
            all.directories.extend(part.directories);
        }
        all
    }
}

impl Manifest {
    pub fn api_version(&self) -> &str {
        self.value.api_version()
    }

    /// Empty for the core group.
    pub fn group(&self) -> &str {
        self.api_version().split_once('/').map_or("", |(group, _)| group)
    }

    pub fn kind(&self) -> &str {
        self.value.kind()
    }

    /// Empty where there is none.
    pub fn name(&self) -> &str {
        self.value.name()
    }

    pub fn namespace(&self) -> Option<&str> {
        Some(self.value.namespace()).filter(|namespace| !namespace.is_empty())
    }

    /// Refuses an object that is too large for a tree. `step` needs one, and completes "too large to".
    pub fn check_size(&self, step: impl Display) -> Result<(), Error> {
        if !self.value.is_large() {
            return Ok(());
        }
        Err(self.site.error("", format_args!("too large to {step}: {}", Cause::TooLarge)))
    }

    /// Whether witgate itself reads objects of its kind, and does not only pass them on.
    fn is_interpreted(&self, formats: &Formats) -> bool {
        let kind @ (group, name) = (self.group(), self.kind());
        group == GROUP
            || formats.of(group, name).is_some()
            || formats.is_configuration(group, name)
            || PLUGIN_KINDS.contains(&kind)
            || kind == ("", "Namespace")
            || name == "CustomResourceDefinition"
            || is_review(&self.value.unpacked_head())
    }
}

impl File {
    /// Every document as an object, with lists replaced by their items.
    ///
    /// A duplicate key is an error where a policy or template of any product could lose a rule by it. Elsewhere it is a
    /// warning, and the last value counts, as in `kubectl`: charts often repeat a label.
    pub fn manifests(self: &Arc<Self>, formats: &Formats) -> Result<Manifests, Error> {
        self.manifests_where(formats, |_| true)
    }

    /// As [`Self::manifests`], but skips the documents that are not `wanted`.
    pub fn manifests_where(
        self: &Arc<Self>,
        formats: &Formats,
        wanted: impl Fn(&Value) -> bool + Sync,
    ) -> Result<Manifests, Error> {
        if let Some(objects) = pieces::read(self, formats, &wanted) {
            return Ok(Manifests { objects, ..Manifests::default() });
        }
        let (mut found, mut index, mut outcome) = (Manifests::default(), 0, Ok(()));
        self.parse(|document| {
            if outcome.is_ok() {
                outcome = Site::of_document(self, index).add_document(formats, document, &wanted, &mut found);
            }
            index += 1;
        })?;
        outcome.map(|()| found)
    }

    /// As [`Self::manifests`], for the object of a suite's case. As for gator, it may lack an `apiVersion`.
    pub fn sample(self: &Arc<Self>, formats: &Formats) -> Result<Manifests, Error> {
        self.manifests(formats).or_else(|error| match self.only_document() {
            Ok((value, site)) if witgate_semantics::objects::lacks_only_api_version(&value) => {
                let warning =
                    site.error("kind", "this object has no apiVersion, so it is matched as in the core group");
                let objects = vec![Manifest { value: value.into(), site }];
                Ok(Manifests { objects, warnings: vec![warning], ..Manifests::default() })
            }
            _ => Err(error),
        })
    }
}

/// The first of `duplicates` by which `object` could lose a rule.
fn lost_rule<'a>(formats: &Formats, object: &Manifest, duplicates: &'a [YamlError]) -> Option<&'a YamlError> {
    let (group, kind) = (object.group(), object.kind());
    if !formats.is_configuration(group, kind) && formats.role(group, kind) != Some(Role::Template) {
        return None;
    }
    duplicates.iter().find(|duplicate| match &duplicate.cause {
        Cause::DuplicateKey(key) => formats.of(group, kind).is_none_or(|format| !format.may_repeat(group, key)),
        _ => true,
    })
}

impl Site {
    /// Adds what the `document` that is written here holds.
    fn add_document(
        self,
        formats: &Formats,
        mut document: Document,
        wanted: &impl Fn(&Value) -> bool,
        found: &mut Manifests,
    ) -> Result<(), Error> {
        let file = self.file.clone();
        if !document.value.is_array() && !text(&document.value["kind"]).ends_with("List") {
            document.restore_items().map_err(|error| file.locate(&error))?;
        }
        let is_whole = document.items.is_empty();
        if is_whole && !wanted(&document.value) {
            return Ok(());
        }
        let duplicates = std::mem::take(&mut document.duplicates);
        if let Some(second) = YamlError::second_object(&duplicates) {
            return Err(file.locate(&second));
        }
        let objects = if is_whole {
            Self::collect(formats, document.value, document.rest.as_deref(), 0, |steps| self.inner(steps))?
        } else {
            self.items(formats, document, wanted)?
        };
        if let Some(duplicate) = objects.iter().find_map(|object| lost_rule(formats, object, &duplicates)) {
            return Err(file.locate(duplicate));
        }
        found.objects.extend(objects);
        let warnings = duplicates.iter().map(|duplicate| file.locate(duplicate));
        found.warnings.extend(warnings.take(WARNINGS_PER_FILE - found.warnings.len()));
        Ok(())
    }

    /// Reads a long list as many lists of one item, so that one item at a time is a tree.
    fn items(
        &self,
        formats: &Formats,
        mut list: Document,
        wanted: &impl Fn(&Value) -> bool,
    ) -> Result<Vec<Manifest>, Error> {
        let kept = list.list().map(std::mem::take).unwrap_or_default();
        let mut taken_out = list.items.into_iter().peekable();
        let mut objects = Vec::new();
        for (index, item) in kept.into_iter().enumerate() {
            let (item, rest) = taken_out
                .next_if(|next| next.index == index)
                .map_or((item, None), |next| (next.document.value(), next.rest));
            let (mut single, mut step_of_index) = (Value::Array(vec![item]), 0);
            if !list.value.is_array() {
                let mut typed = json!({"apiVersion": list.value["apiVersion"], "kind": list.value["kind"]});
                typed["items"] = single;
                (single, step_of_index) = (typed, 1);
            }
            let site_of = |mut steps: Vec<String>| {
                if let Some(step) = steps.get_mut(step_of_index) {
                    *step = index.to_string();
                }
                self.inner(steps)
            };
            if wanted(&single) {
                objects.extend(Self::collect(formats, single, rest.as_deref(), step_of_index + 1, site_of)?);
            }
        }
        Ok(objects)
    }

    /// The objects in a `value` that is written here, inside another object.
    pub fn manifests(self, formats: &Formats, value: Value) -> Result<Vec<Manifest>, Error> {
        Self::collect(formats, value, None, 0, |steps| self.inner(steps))
    }

    /// `site_of` gets the steps from `value` to an object. `rest` is the [rest](Document::rest) of the one that is
    /// `depth` steps away.
    fn collect(
        formats: &Formats,
        value: Value,
        rest: Option<&str>,
        depth: usize,
        site_of: impl Fn(Vec<String>) -> Self,
    ) -> Result<Vec<Manifest>, Error> {
        let found = witgate_semantics::objects::collect(value)
            .map_err(|invalid| site_of(invalid.steps).error(&invalid.field, invalid.cause))?;
        let mut objects = Vec::with_capacity(found.len());
        for (steps, value) in found {
            let rest = rest.filter(|_| steps.len() == depth);
            let packed = rest.map_or_else(|| Packed::from(&value), |rest| Packed::large(value.clone(), rest));
            let object = Manifest { value: packed, site: site_of(steps) };
            if rest.is_some() && object.is_interpreted(formats) {
                object.check_size(format_args!("read as a {}", object.kind()))?;
            }
            formats.check_type(object.api_version(), object.kind()).map_err(|fault| object.site.invalid([fault]))?;
            let refusals = formats.mistakes(&value).refusals;
            if !refusals.is_empty() && value["metadata"]["annotations"][crate::KEEPS_MISTAKES].is_null() {
                return Err(object.site.invalid(refusals));
            }
            objects.push(object);
        }
        Ok(objects)
    }
}
