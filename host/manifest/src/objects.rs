//! The Kubernetes objects in a file's documents.

use std::sync::Arc;

use serde_json::Value;
use witgate_compat::nco;
use witgate_yaml::{Cause, Document};

use crate::{Error, File, Found, Site, pieces};

/// Warnings are placed by a scan of the text, so their number is bounded.
const WARNINGS_PER_FILE: usize = 10;

/// An object with an `apiVersion` and a `kind`.
#[derive(Clone, Debug)]
pub struct Manifest {
    pub value: Arc<Value>,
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
        self.value["apiVersion"].as_str().unwrap_or_default()
    }

    /// Empty for the core group.
    pub fn group(&self) -> &str {
        self.api_version().split_once('/').map_or("", |(group, _)| group)
    }

    pub fn kind(&self) -> &str {
        self.value["kind"].as_str().unwrap_or_default()
    }

    /// Empty where there is none.
    pub fn name(&self) -> &str {
        self.value["metadata"]["name"].as_str().unwrap_or_default()
    }

    pub fn namespace(&self) -> Option<&str> {
        self.value["metadata"]["namespace"].as_str().filter(|namespace| !namespace.is_empty())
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
    pub fn manifests_where(self: &Arc<Self>, wanted: impl Fn(&Value) -> bool) -> Result<Manifests, Error> {
        let mut found = Manifests::default();
        let documents: Vec<_> = match pieces::parse(self.text()) {
            Some(values) => values.into_iter().map(|value| (value, Vec::new())).collect(),
            None => self.parse()?.into_iter().map(|Document { value, duplicates, .. }| (value, duplicates)).collect(),
        };
        for (index, (value, duplicates)) in documents.into_iter().enumerate().filter(|(_, (value, _))| wanted(value)) {
            if let Some(second) = second_object(&duplicates) {
                let cause = format!("{}: a second object starts here; put `---` between the two", second.cause);
                return Err(self.error((second.line, second.column), cause));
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

/// Where two objects have run together, so that the first is lost.
fn second_object(duplicates: &[witgate_yaml::Error]) -> Option<&witgate_yaml::Error> {
    let first =
        |name: &str| duplicates.iter().find(|own| matches!(&own.cause, Cause::DuplicateKey(key) if key == name));
    let (kind, metadata) = (first("kind")?, first("metadata")?);
    let start = first("apiVersion").filter(|own| own.column == kind.column && own.line < kind.line).unwrap_or(kind);
    (kind.column == metadata.column).then_some(start)
}

fn collect(mut value: Value, site: Site, objects: &mut Vec<Manifest>) -> Result<(), Error> {
    if let Value::Array(items) = value {
        let mut items = items.into_iter().enumerate();
        return items.try_for_each(|(index, item)| collect(item, site.inner([index.to_string()]), objects));
    }
    if !value.is_object() {
        return Err(site.error("", "expected a Kubernetes object, with an apiVersion and a kind"));
    }
    let kind = required(&value, "kind", &site)?;
    let typed = !kind.eq_ignore_ascii_case("List");
    // kubectl applies the items of any object that has some, whatever its kind.
    let holds_objects =
        |items: &Vec<Value>| kind.ends_with("List") || items.iter().any(|item| item["kind"].is_string());
    if typed && !value["items"].as_array().is_some_and(holds_objects) {
        let api_version = required(&value, "apiVersion", &site)?;
        check_identity(&value["metadata"], &site)?;
        witgate_compat::check_type(api_version, kind).map_err(|fault| site.invalid([fault]))?;
        let slips = witgate_compat::slips(&value);
        if !slips.is_empty() {
            return Err(site.invalid(slips));
        }
        objects.push(Manifest { value: Arc::new(value), site });
        return Ok(());
    }
    // The items of a typed list, such as a PodList, leave their type out.
    let implied = [("kind", Value::from(kind.strip_suffix("List"))), ("apiVersion", value["apiVersion"].clone())];

    let mut items = match value.get_mut("items").map(Value::take) {
        Some(Value::Array(items)) => items,
        Some(Value::Null) => Vec::new(),
        _ => return Err(site.error("items", "items: expected a list of objects")),
    };
    for fields in items.iter_mut().filter(|_| typed).filter_map(Value::as_object_mut) {
        for (name, implied) in &implied {
            fields.entry(*name).or_insert_with(|| implied.clone());
        }
    }
    collect(Value::Array(items), site.inner(["items".to_owned()]), objects)
}

fn required<'a>(object: &'a Value, field: &str, site: &Site) -> Result<&'a str, Error> {
    let missing = || site.error(field, format_args!("{field}: every Kubernetes object needs one, as a string"));
    let text = object[field].as_str().filter(|text| !text.is_empty()).ok_or_else(missing)?;
    // No cluster would take it, and no policy would match it.
    let punctuation = if field == "kind" { "-" } else { "-./" };
    match text.chars().find(|character| !character.is_ascii_alphanumeric() && !punctuation.contains(*character)) {
        Some(stray) => Err(site.error(field, format_args!("{field}: {text:?} may not hold {stray:?}"))),
        None => Ok(text),
    }
}

fn check_identity(metadata: &Value, site: &Site) -> Result<(), Error> {
    let is_not_text = |field: &&str| !metadata[field].is_string() && !metadata[field].is_null();
    let (field, wanted) = match ["name", "generateName", "namespace"].into_iter().find(is_not_text) {
        Some(field) => (format!("metadata.{field}"), "a string; quote it"),
        None if metadata.is_object() || metadata.is_null() => return Ok(()),
        None => ("metadata".to_owned(), "a map"),
    };
    Err(site.error(&field, format_args!("{field}: expected {wanted}")))
}
