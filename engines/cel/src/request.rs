//! An admission request, as the variables that Kubernetes gives an expression.

use std::collections::BTreeMap;

use cel::common::{
    types::{CelBool, CelNull, CelString},
    value::Val,
};

use witgate_engine_kit::{Change, tokens_of};

use crate::value::{self, Json, ReadError, Value};

#[derive(Clone)]
pub struct Request {
    pub(crate) object: Value,
    pub(crate) old_object: Value,
    pub(crate) namespace_object: Value,
    is_deletion: bool,
    /// All other fields.
    attributes: Value,
    /// For a request about a Namespace, `attributes` with the Namespace's name as `namespace`.
    attributes_with_name: Option<Value>,
    /// Only a draft has one.
    read_error: Option<ReadError>,
}

impl Request {
    pub(crate) fn parse(json: &str) -> serde_json::Result<Self> {
        let fields: BTreeMap<String, Json> = serde_json::from_str(json)?;
        Ok(Self::of_fields(fields.into_iter().map(|(name, Json(value))| (name, value)).collect()))
    }

    /// As [`Self::parse`], for mutators. Call [`Self::check_readable`] after them.
    pub(crate) fn parse_draft(json: &str) -> serde_json::Result<Self> {
        let read_error = ReadError::default();
        let request = Self::of_fields(value::read_draft(json, &read_error)?);
        Ok(Self { read_error: Some(read_error), ..request })
    }

    fn of_fields(mut fields: BTreeMap<String, Value>) -> Self {
        let is_set = |value: &Value| {
            value.downcast_ref::<CelNull>().is_none()
                && value.downcast_ref::<CelString>().is_none_or(|text| !text.is_empty())
        };
        fields.retain(|name, value| value::is_unread(value) || is_set(value) || name == "options");
        let [object, old_object, namespace_object] =
            ["object", "oldObject", "namespaceObject"].map(|name| fields.remove(name));
        fields.remove("_unstable");

        // The API server always sets these, and a review of a file may lack them.
        let operation = fields.entry("operation".into()).or_insert_with(|| value::string(""));
        let is_deletion = operation.equals(&CelString::from("DELETE"));
        fields.entry("userInfo".into()).or_insert_with(|| value::map([]));
        fields.entry("dryRun".into()).or_insert_with(|| Box::new(CelBool::from(false)));

        let (object, old_object) = if is_deletion { (None, old_object.or(object)) } else { (object, old_object) };
        let [object, old_object, namespace_object] =
            [object, old_object, namespace_object].map(|found| found.unwrap_or_else(value::null));
        let attributes_with_name = name_of_namespace(&fields, if is_deletion { &*old_object } else { &*object })
            .map(|name| value::map(fields.clone().into_iter().chain([("namespace".to_owned(), name)])));
        Self {
            object,
            old_object,
            namespace_object,
            is_deletion,
            attributes: value::map(fields),
            attributes_with_name,
            read_error: None,
        }
    }

    pub(crate) fn check_readable(&self) -> Result<(), String> {
        let cause = self.read_error.as_ref().and_then(|error| error.get());
        cause.map_or(Ok(()), |cause| Err(format!("the input cannot be read: {cause}")))
    }

    pub(crate) fn with_object(&self, object: Value) -> Self {
        Self { object, ..self.clone() }
    }

    /// After an error, the object is spoilt.
    pub(crate) fn change(&mut self, Change { path, had_value, value }: &Change) -> Result<(), String> {
        let value = value.as_deref().map(serde_json::from_str).transpose().map_err(|error| error.to_string())?;
        value::put(&mut self.object, &tokens_of(path), !had_value, value.map(|Json(value)| value))
            .ok_or_else(|| "a change does not fit the request's object".to_owned())
    }

    /// The object, or for a deletion the old one.
    pub(crate) fn any_object(&self) -> &Value {
        if self.is_deletion { &self.old_object } else { &self.object }
    }

    /// The API server puts a Namespace's name in `request.namespace`. Gatekeeper takes it out, and so does the host.
    pub(crate) fn attributes(&self, as_gatekeeper: bool) -> &Value {
        self.attributes_with_name.as_ref().filter(|_| !as_gatekeeper).unwrap_or(&self.attributes)
    }
}

fn name_of_namespace(fields: &BTreeMap<String, Value>, object: &(dyn Val + 'static)) -> Option<Value> {
    let is = |key: &str, text: &str| {
        let found = fields.get("kind").and_then(|kind| value::field(&**kind, key));
        found.map_or(text.is_empty(), |found| found.equals(&CelString::from(text)))
    };
    if !is("kind", "Namespace") || !is("group", "") {
        return None;
    }
    let of_object = || Some(value::field(&*value::field(object, "metadata")?, "name")?.into_owned());
    fields.get("name").cloned().or_else(of_object)
}
