//! An admission request, as the variables that Kubernetes gives an expression.

use std::collections::BTreeMap;

use cel::common::{
    types::{CelBool, CelNull, CelString},
    value::Val,
};

use crate::value::{self, Json, Value};

pub struct Request {
    pub(crate) object: Value,
    pub(crate) old_object: Value,
    pub(crate) namespace_object: Value,
    /// The object, or for a deletion the old one.
    pub(crate) any_object: Value,
    /// All other fields.
    attributes: Value,
    /// For a request about a Namespace, `attributes` with the Namespace's name as `namespace`.
    attributes_with_name: Option<Value>,
}

impl Request {
    pub(crate) fn parse(json: &str) -> serde_json::Result<Self> {
        let fields: BTreeMap<String, Json> = serde_json::from_str(json)?;
        let is_set = |value: &Value| {
            value.downcast_ref::<CelNull>().is_none()
                && value.downcast_ref::<CelString>().is_none_or(|text| !text.is_empty())
        };
        let mut fields: BTreeMap<_, _> = fields
            .into_iter()
            .map(|(name, Json(value))| (name, value))
            .filter(|(name, value)| is_set(value) || name == "options")
            .collect();
        let [object, old_object, namespace_object] =
            ["object", "oldObject", "namespaceObject"].map(|name| fields.remove(name));
        fields.remove("_unstable");

        // The API server always sets these, and a review of a file may lack them.
        let operation = fields.entry("operation".into()).or_insert_with(|| value::string(""));
        let is_deletion = operation.equals(&CelString::from("DELETE"));
        fields.entry("userInfo".into()).or_insert_with(|| value::map([]));
        fields.entry("dryRun".into()).or_insert_with(|| Box::new(CelBool::from(false)));

        let (object, old_object) = if is_deletion { (None, old_object.or(object)) } else { (object, old_object) };
        let any_object = if is_deletion { old_object.clone() } else { object.clone() };
        let [object, old_object, namespace_object, any_object] =
            [object, old_object, namespace_object, any_object].map(|found| found.unwrap_or_else(value::null));
        let attributes_with_name = name_of_namespace(&fields, &*any_object)
            .map(|name| value::map(fields.clone().into_iter().chain([("namespace".to_owned(), name)])));
        Ok(Self {
            object,
            old_object,
            namespace_object,
            any_object,
            attributes: value::map(fields),
            attributes_with_name,
        })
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
