//! The Kubernetes objects in a document, and how they are named in messages.

use serde_json::Value;

/// What is wrong with a document, and where.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct InvalidDocument {
    /// The way to the object, where it is an item of a list.
    pub steps: Vec<String>,
    /// A dotted path from there.
    pub field: String,
    pub cause: String,
}

/// A field, and what is wrong with it.
type Fault = (String, String);

/// The document as an object, or a list's items, each with the way to it.
pub fn collect(document: Value) -> Result<Vec<(Vec<String>, Value)>, InvalidDocument> {
    let (mut found, mut steps) = (Vec::new(), Vec::new());
    gather(document, &mut steps, &mut found).map_err(|(field, cause)| InvalidDocument { steps, field, cause })?;
    Ok(found)
}

/// Whether `document` would be one object if it had an `apiVersion`, which is all that gator asks of a suite's object.
pub fn lacks_only_api_version(document: &Value) -> bool {
    document["apiVersion"].as_str().map_or(document["apiVersion"].is_null(), str::is_empty)
        && required(document, "kind").is_ok_and(|kind| !kind.ends_with("List"))
        && check_identity(&document["metadata"]).is_ok()
}

/// On a fault, `steps` is left leading to it.
fn gather(mut value: Value, steps: &mut Vec<String>, found: &mut Vec<(Vec<String>, Value)>) -> Result<(), Fault> {
    let mut below = |step: String, value| {
        steps.push(step);
        gather(value, steps, found)?;
        steps.pop();
        Ok(())
    };
    if let Value::Array(items) = value {
        return items.into_iter().enumerate().try_for_each(|(index, item)| below(index.to_string(), item));
    }
    if !value.is_object() {
        return Err((String::new(), "expected a Kubernetes object, with an apiVersion and a kind".to_owned()));
    }
    let kind = required(&value, "kind")?;
    let typed = !kind.eq_ignore_ascii_case("List");
    // kubectl applies the items of any object that has some, whatever its kind.
    let holds_objects =
        |items: &Vec<Value>| kind.ends_with("List") || items.iter().any(|item| item["kind"].is_string());
    if typed && !value["items"].as_array().is_some_and(holds_objects) {
        required(&value, "apiVersion")?;
        check_identity(&value["metadata"])?;
        found.push((steps.clone(), value));
        return Ok(());
    }
    // The items of a typed list, such as a PodList, leave their type out.
    let implied = [("kind", Value::from(kind.strip_suffix("List"))), ("apiVersion", value["apiVersion"].clone())];

    let mut items = match value.get_mut("items").map(Value::take) {
        Some(Value::Array(items)) => items,
        Some(Value::Null) => Vec::new(),
        _ => return Err(fault("items", "expected a list of objects")),
    };
    for fields in items.iter_mut().filter(|_| typed).filter_map(Value::as_object_mut) {
        for (name, implied) in &implied {
            fields.entry(*name).or_insert_with(|| implied.clone());
        }
    }
    below("items".to_owned(), Value::Array(items))
}

fn fault(field: &str, problem: &str) -> Fault {
    (field.to_owned(), format!("{field}: {problem}"))
}

fn required<'a>(object: &'a Value, field: &str) -> Result<&'a str, Fault> {
    let missing = || fault(field, "every Kubernetes object needs one, as a string");
    let text = object[field].as_str().filter(|text| !text.is_empty()).ok_or_else(missing)?;
    // No cluster would take it, and no policy would match it.
    let punctuation = if field == "kind" { "-" } else { "-./" };
    match text.chars().find(|character| !character.is_ascii_alphanumeric() && !punctuation.contains(*character)) {
        Some(character) => Err(fault(field, &format!("{text:?} may not hold {character:?}"))),
        None => Ok(text),
    }
}

fn check_identity(metadata: &Value) -> Result<(), Fault> {
    let is_not_text = |field: &&str| !metadata[field].is_string() && !metadata[field].is_null();
    match ["name", "generateName", "namespace"].into_iter().find(is_not_text) {
        Some(field) => Err(fault(&format!("metadata.{field}"), "expected a string; quote it")),
        None if metadata.is_object() || metadata.is_null() => Ok(()),
        None => Err(fault("metadata", "expected a map")),
    }
}

/// The string at a JSON pointer, or else the empty one.
pub fn text<'a>(object: &'a Value, pointer: &str) -> &'a str {
    object.pointer(pointer).and_then(Value::as_str).unwrap_or_default()
}

/// As `v1/Pod team-a/web`.
pub fn describe(object: &Value) -> String {
    let [api_version, kind, namespace, name] = ["/apiVersion", "/kind", "/metadata/namespace", "/metadata/name"]
        .map(|pointer| text(object, pointer).replace(char::is_control, " "));
    let slash = if namespace.is_empty() { "" } else { "/" };
    format!("{api_version}/{kind} {namespace}{slash}{name}")
}
