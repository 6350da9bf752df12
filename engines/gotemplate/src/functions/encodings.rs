//! JSON, YAML, base 64 and 32, and hashes.

use data_encoding::{BASE32, BASE64, Encoding, HEXLOWER};
use serde_json::{Value as Json, json};
use sha1::Sha1;
use sha2::{Digest, Sha256, Sha512};
use witgate_yaml::Options;

use crate::value::{MapKind, Value};

functions! {
    "toJson" "mustToJson" => |value: &Value| escape_html(&raw_json(value.to_json()?.to_string()));
    "toPrettyJson" "mustToPrettyJson" => |value: &Value| escape_html(&raw_json(format!("{:#}", value.to_json()?)));
    "toRawJson" "mustToRawJson" => |value: &Value| raw_json(value.to_json()?.to_string());
    "toYaml" => |value: &Value| to_yaml(&value.to_json()?);
    "fromJson" => |text: &str| as_map(parse_json(text));
    "fromJsonArray" => |text: &str| as_list(parse_json(text));
    "mustFromJson" => |text: &str| decoded(&parse_json(text)?);
    "fromYaml" => |text: &str| as_map(parse_yaml(text));
    "fromYamlArray" => |text: &str| as_list(parse_yaml(text));

    "b64enc" => |text: &str| BASE64.encode(text.as_bytes());
    "b64dec" => |text: &str| decode(&BASE64, text)?;
    "b32enc" => |text: &str| BASE32.encode(text.as_bytes());
    "b32dec" => |text: &str| decode(&BASE32, text)?;
    "sha1sum" => |text: &str| HEXLOWER.encode(&Sha1::digest(text));
    "sha256sum" => |text: &str| HEXLOWER.encode(&Sha256::digest(text));
    "sha512sum" => |text: &str| HEXLOWER.encode(&Sha512::digest(text));
    "adler32sum" => |text: &str| adler2::adler32_slice(text.as_bytes()).to_string();
}

fn raw_json(json: String) -> String {
    json.replace('\u{2028}', "\\u2028").replace('\u{2029}', "\\u2029")
}

fn escape_html(json: &str) -> String {
    json.replace('<', "\\u003c").replace('>', "\\u003e").replace('&', "\\u0026")
}

fn to_yaml(value: &Json) -> String {
    let mut text = witgate_yaml::to_string(value);
    text.pop();
    text
}

fn parse_json(text: &str) -> Result<Json, String> {
    text.parse().map_err(|error: serde_json::Error| error.to_string())
}

fn parse_yaml(text: &str) -> Result<Json, String> {
    let documents = witgate_yaml::parse_with(text, Options { last_key_wins: true, ..Options::default() });
    Ok(documents.map_err(|error| error.to_string())?.into_iter().next().map_or(Json::Null, |document| document.value))
}

/// Go decodes every number as a float.
fn decoded(json: &Json) -> Value {
    Value::from_json_as(json, Value::float, MapKind::Any)
}

/// As in Helm, a failure becomes the key `Error`.
fn as_map(parsed: Result<Json, String>) -> Value {
    decoded(&match parsed {
        Ok(Json::Null) => json!({}),
        Ok(map @ Json::Object(_)) => map,
        other => json!({"Error": other.err().unwrap_or_else(|| "the text is not a map".to_owned())}),
    })
}

/// As in Helm, a failure becomes the only item.
fn as_list(parsed: Result<Json, String>) -> Value {
    decoded(&match parsed {
        Ok(Json::Null) => json!([]),
        Ok(list @ Json::Array(_)) => list,
        other => json!([other.err().unwrap_or_else(|| "the text is not a list".to_owned())]),
    })
}

/// sprig would give the error's text as the result.
fn decode(encoding: &Encoding, text: &str) -> Result<String, String> {
    let bytes = encoding.decode(text.replace(['\r', '\n'], "").as_bytes()).map_err(|error| error.to_string())?;
    String::from_utf8(bytes).map_err(|_| "the result is not UTF-8".to_owned())
}
