//! From a template's documents to objects.

use serde_json::Value;
use witgate_yaml::Document;

/// The objects of all documents, top-level lists and `kind: List`s, as JSON.
///
/// An error has the line of the output at which the offending document starts, and never quotes a value.
pub fn objects(documents: &[Document]) -> Result<Vec<String>, (usize, String)> {
    let mut objects = Vec::new();
    for document in documents {
        gather(&document.value, &mut objects).map_err(|cause| (document.line(), cause))?;
    }
    Ok(objects)
}

fn gather(value: &Value, objects: &mut Vec<String>) -> Result<(), String> {
    let found = match value {
        Value::Null => return Ok(()),
        Value::Array(items) => return items.iter().try_for_each(|item| gather(item, objects)),
        Value::Object(list) if value["kind"] == "List" => {
            return gather(list.get("items").ok_or("the output has a List without items")?, objects);
        }
        Value::Object(_) => {
            objects.push(serde_json::to_string(value).map_err(|error| error.to_string())?);
            return Ok(());
        }
        Value::String(_) => "a string",
        Value::Number(_) => "a number",
        Value::Bool(_) => "a boolean",
    };
    Err(format!("the output has {found} where an object should be"))
}
