//! The Kubernetes objects in a file's documents.

use std::sync::Arc;

use serde_json::Value;
use witgate_api::format::{Formats, Role};
use witgate_semantics::{Packed, kubernetes::text};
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

/// Objects, and warnings about them.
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
        text(&self.value.head()["apiVersion"])
    }

    /// Empty for the core group.
    pub fn group(&self) -> &str {
        self.api_version().split_once('/').map_or("", |(group, _)| group)
    }

    pub fn kind(&self) -> &str {
        text(&self.value.head()["kind"])
    }

    /// Empty where there is none.
    pub fn name(&self) -> &str {
        text(&self.value.head()["metadata"]["name"])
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

    /// As [`Self::manifests`], but skips the documents that are not `wanted`.
    pub fn manifests_where(
        self: &Arc<Self>,
        formats: &Formats,
        wanted: impl Fn(&Value) -> bool + Sync,
    ) -> Result<Manifests, Error> {
        if let Some(objects) = pieces::read(self, formats, &wanted) {
            return Ok(Manifests { objects, ..Manifests::default() });
        }
        let mut found = Manifests::default();
        let documents = self.parse()?.into_iter().enumerate();
        for (index, Document { value, duplicates, .. }) in documents.filter(|(_, document)| wanted(&document.value)) {
            if let Some(second) = witgate_yaml::Error::second_object(&duplicates) {
                return Err(self.error((second.line, second.column), second.cause));
            }
            let objects = Site::of_document(self, index).manifests(formats, value)?;
            let locate = |error: &witgate_yaml::Error| self.error((error.line, error.column), &error.cause);
            for object in &objects {
                if let Some(duplicate) = duplicates.iter().find(|error| may_lose_a_rule(formats, object, &error.cause))
                {
                    return Err(locate(duplicate));
                }
            }
            found.objects.extend(objects);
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
    if !formats.is_configuration(group, kind) && formats.role(group, kind) != Some(Role::Template) {
        return false;
    }
    let Cause::DuplicateKey(key) = duplicate else { return true };
    formats.of(group, kind).is_none_or(|format| !format.may_repeat(group, key))
}

impl Site {
    /// The objects in a `value` that is written here, inside another object.
    pub fn manifests(self, formats: &Formats, value: Value) -> Result<Vec<Manifest>, Error> {
        let found = witgate_semantics::objects::collect(value)
            .map_err(|invalid| self.inner(invalid.steps).error(&invalid.field, invalid.cause))?;
        let mut objects = Vec::with_capacity(found.len());
        for (steps, value) in found {
            let object = Manifest { value: Packed::from(&value), site: self.inner(steps) };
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
