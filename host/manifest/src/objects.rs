//! The Kubernetes objects in a file's documents.

use std::sync::Arc;

use serde_json::Value;
use witgate_api::format::{Formats, Role};
use witgate_semantics::Packed;
use witgate_yaml::{Cause, Document};

use crate::{Error, File, Found, Site, pieces};

/// Warnings are placed by a scan of the text, so their number is bounded.
const WARNINGS_PER_FILE: usize = 10;

/// An object with an `apiVersion` and a `kind`.
#[derive(Clone, Debug)]
pub struct Manifest {
    pub value: Packed,
    pub site: Site,
}

/// Objects, and what is doubtful about them.
#[derive(Clone, Debug, Default)]
pub struct Manifests {
    pub objects: Vec<Manifest>,
    pub warnings: Vec<Error>,
    /// The `.wasm` files among the paths, unread.
    pub components: Vec<Found>,
}

impl FromIterator<Self> for Manifests {
    fn from_iter<I: IntoIterator<Item = Self>>(parts: I) -> Self {
        let mut all = Self::default();
        for part in parts {
            all.objects.extend(part.objects);
            all.warnings.extend(part.warnings);
            all.components.extend(part.components);
        }
        all
    }
}

impl Manifest {
    pub fn api_version(&self) -> &str {
        self.value.head()["apiVersion"].as_str().unwrap_or_default()
    }

    /// Empty for the core group.
    pub fn group(&self) -> &str {
        self.api_version().split_once('/').map_or("", |(group, _)| group)
    }

    pub fn kind(&self) -> &str {
        self.value.head()["kind"].as_str().unwrap_or_default()
    }

    /// Empty where there is none.
    pub fn name(&self) -> &str {
        self.value.head()["metadata"]["name"].as_str().unwrap_or_default()
    }

    pub fn namespace(&self) -> Option<&str> {
        self.value.head()["metadata"]["namespace"].as_str().filter(|namespace| !namespace.is_empty())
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

    /// As [`Self::manifests`], passing over the documents that are not `wanted`.
    pub fn manifests_where(
        self: &Arc<Self>,
        formats: &Formats,
        wanted: impl Fn(&Value) -> bool + Sync,
    ) -> Result<Manifests, Error> {
        if let Some(objects) = pieces::read(self, formats, &wanted) {
            return Ok(Manifests { objects, ..Manifests::default() });
        }
        let (mut found, documents) = (Manifests::default(), self.parse()?.into_iter().enumerate());
        for (index, Document { value, duplicates, .. }) in documents.filter(|(_, document)| wanted(&document.value)) {
            if let Some(second) = witgate_yaml::Error::second_object(&duplicates) {
                return Err(self.error((second.line, second.column), second.cause));
            }
            let first = found.objects.len();
            collect(
                formats,
                value,
                Site { file: self.clone(), document: index, steps: Vec::new() },
                &mut found.objects,
            )?;
            let locate = |error: &witgate_yaml::Error| self.error((error.line, error.column), &error.cause);
            for object in &found.objects[first..] {
                if let Some(duplicate) =
                    duplicates.iter().find(|duplicate| may_lose_a_rule(formats, object, &duplicate.cause))
                {
                    return Err(locate(duplicate));
                }
            }
            found.warnings.extend(duplicates.iter().map(locate).take(WARNINGS_PER_FILE - found.warnings.len()));
        }
        Ok(found)
    }

    /// As [`Self::manifests`], for the object of a suite's case. As for gator, it may lack an `apiVersion`.
    pub fn sample(self: &Arc<Self>, formats: &Formats) -> Result<Manifests, Error> {
        self.manifests(formats).or_else(|error| match self.only_document() {
            Ok((value, site)) if witgate_semantics::objects::lacks_only_api_version(&value) => {
                let warning =
                    site.error("kind", "this object has no apiVersion, so it is matched as in the core group");
                let objects = vec![Manifest { value: value.into(), site }];
                Ok(Manifests { objects, warnings: vec![warning], components: Vec::new() })
            }
            _ => Err(error),
        })
    }
}

fn may_lose_a_rule(formats: &Formats, object: &Manifest, duplicate: &Cause) -> bool {
    let (group, kind) = (object.group(), object.kind());
    if !formats.is_configuration(group) && formats.role(group, kind) != Some(Role::Template) {
        return false;
    }
    let Cause::DuplicateKey(key) = duplicate else { return true };
    formats.of(group, kind).is_none_or(|format| !format.may_repeat(group, key))
}

impl Site {
    /// The objects in a `value` that is written here, inside another object.
    pub fn manifests(self, formats: &Formats, value: Value) -> Result<Vec<Manifest>, Error> {
        let mut objects = Vec::new();
        collect(formats, value, self, &mut objects).map(|()| objects)
    }
}

fn collect(formats: &Formats, value: Value, site: Site, objects: &mut Vec<Manifest>) -> Result<(), Error> {
    let found = witgate_semantics::objects::collect(value);
    for (steps, value) in found.map_err(|stray| site.inner(stray.steps).error(&stray.field, stray.cause))? {
        let object = Manifest { value: Packed::from(&value), site: site.inner(steps) };
        formats.check_type(object.api_version(), object.kind()).map_err(|fault| object.site.invalid([fault]))?;
        let refusals = formats.mistakes(&value).refusals;
        if !refusals.is_empty() && value["metadata"]["annotations"][crate::KEEPS_MISTAKES].is_null() {
            return Err(object.site.invalid(refusals));
        }
        objects.push(object);
    }
    Ok(())
}
