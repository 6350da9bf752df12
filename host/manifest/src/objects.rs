//! The Kubernetes objects in a file's documents.

use std::sync::Arc;

use serde_json::Value;
use witgate_compat::nco;
use witgate_semantics::Packed;
use witgate_yaml::Document;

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

    /// Whether it configures witgate, as opposed to being something that witgate judges.
    pub fn is_configuration(&self) -> bool {
        self.group() == witgate_api::GROUP || self.group().ends_with(".gatekeeper.sh")
    }
}

impl File {
    /// Every document as an object, with lists replaced by their items.
    ///
    /// A duplicate key is an error in a policy or template of any product. Elsewhere it is a warning, and the last value
    /// counts, as in `kubectl`: charts often repeat a label.
    pub fn manifests(self: &Arc<Self>) -> Result<Manifests, Error> {
        self.manifests_where(|_| true)
    }

    /// As [`Self::manifests`], passing over the documents that are not `wanted`.
    pub fn manifests_where(self: &Arc<Self>, wanted: impl Fn(&Value) -> bool + Sync) -> Result<Manifests, Error> {
        if let Some(objects) = pieces::read(self, &wanted) {
            return Ok(Manifests { objects, ..Manifests::default() });
        }
        let (mut found, documents) = (Manifests::default(), self.parse()?.into_iter().enumerate());
        for (index, Document { value, duplicates, .. }) in documents.filter(|(_, document)| wanted(&document.value)) {
            if let Some(second) = witgate_yaml::Error::second_object(&duplicates) {
                return Err(self.error((second.line, second.column), second.cause));
            }
            let first = found.objects.len();
            collect(value, Site { file: self.clone(), document: index, steps: Vec::new() }, &mut found.objects)?;
            let mut duplicates =
                duplicates.into_iter().map(|error| self.error((error.line, error.column), error.cause));
            let is_strict = |own: &Manifest| own.is_configuration() || nco::Kind::of(own.group(), own.kind()).is_some();
            if found.objects[first..].iter().any(is_strict) {
                duplicates.next().map_or(Ok(()), Err)?;
            }
            found.warnings.extend(duplicates.take(WARNINGS_PER_FILE - found.warnings.len()));
        }
        Ok(found)
    }
}

impl Site {
    /// The objects in a `value` that is written here, inside another object.
    pub fn manifests(self, value: Value) -> Result<Vec<Manifest>, Error> {
        let mut objects = Vec::new();
        collect(value, self, &mut objects).map(|()| objects)
    }
}

fn collect(value: Value, site: Site, objects: &mut Vec<Manifest>) -> Result<(), Error> {
    let found = witgate_semantics::objects::collect(value);
    for (steps, value) in found.map_err(|stray| site.inner(stray.steps).error(&stray.field, stray.cause))? {
        let object = Manifest { value: Packed::from(&value), site: site.inner(steps) };
        witgate_compat::check_type(object.api_version(), object.kind())
            .map_err(|fault| object.site.invalid([fault]))?;
        let slips = witgate_compat::slips(&value);
        if !slips.is_empty() && value["metadata"]["annotations"][crate::KEEPS_SLIPS].is_null() {
            return Err(object.site.invalid(slips));
        }
        objects.push(object);
    }
    Ok(())
}
