//! Objects in files that stand in for a registry or for a provider of external data.
//!
//! What no fixture says is a failure. A test must not pass because an answer was left out.

use std::collections::{BTreeMap, BTreeSet};

use serde::Deserialize;
use serde_json::{Value, json};

use crate::{
    Found, InvalidSpec, Packed,
    image::{ImageLookup, Question, Reference, SignatureQuestion},
    kubernetes::{items, text},
    names::{group_of, quoted},
    provider::{ProviderAnswer, Response},
    schema,
};

const API_VERSION: &str = "fixtures.witgate.dev/v1";
const IMAGE: &str = "Image";
const PROVIDER_RESPONSE: &str = "ProviderResponse";

/// Whether an object of this apiVersion is a fixture, and so is not checked by policies.
pub fn is_fixture(api_version: &str) -> bool {
    group_of(api_version) == group_of(API_VERSION)
}

pub fn check(fixture: &Packed) -> Result<(), Vec<InvalidSpec>> {
    let refuse = |field, problem: &str| Err(vec![InvalidSpec::new(field, problem)]);
    if fixture.is_large() {
        return refuse("kind", "the object is too large to be read as a fixture");
    }
    let object = fixture.unpacked();
    schema::check(&schema_of(fixture.kind()), &object)?;
    if fixture.kind() != IMAGE {
        return Ok(());
    }
    match Reference::of_image(fixture.name()) {
        Ok(Reference { digest: Some(_), .. }) => {}
        Ok(_) => return refuse("metadata.name", "it must end with the image's digest, as in nginx:1@sha256:…"),
        Err(cause) => return refuse("metadata.name", &cause.to_string()),
    }
    for list in ["signatures", "attestations"] {
        let has_one_signer = |entry: &Value| {
            let [key, issuer, subject] = ["publicKey", "issuer", "subject"].map(|field| entry[field].is_string());
            issuer == subject && key != issuer
        };
        if let Some(index) = items(&object[list]).position(|entry| !has_one_signer(entry)) {
            return refuse(&format!("{list}[{index}]"), "set either publicKey, or issuer and subject");
        }
    }
    Ok(())
}

fn schema_of(kind: &str) -> Value {
    let map = |fields: Value, required: &[&str]| json!({"type": "object", "properties": fields, "required": required, "additionalProperties": false});
    let list = |item: Value| json!({"type": "array", "items": item});
    let (text, any_map) = (json!({"type": "string", "minLength": 1}), json!({"type": "object"}));
    let signature = json!({"publicKey": text, "issuer": text, "subject": text, "time": text, "claims": any_map});
    let mut attestation = signature.clone();
    (attestation["predicateType"], attestation["predicate"]) = (text.clone(), json!({}));
    let item = map(json!({"key": {"type": "string"}, "value": {}, "error": text}), &["key"]);
    let mut fields = match kind {
        PROVIDER_RESPONSE => {
            let response = json!({"idempotent": {"type": "boolean"}, "items": list(item), "systemError": text});
            json!({"response": map(response, &[])})
        }
        _ => json!({
            "index": any_map, "manifest": any_map, "config": any_map, "error": text,
            "signatures": list(map(signature, &[])), "attestations": list(map(attestation, &["predicateType"])),
        }),
    };
    fields["apiVersion"] = json!({"const": API_VERSION});
    fields["kind"] = json!({"enum": [IMAGE, PROVIDER_RESPONSE]});
    fields["metadata"] = json!({"type": "object", "properties": {"name": text}, "required": ["name"]});
    map(fields, &["metadata"])
}

#[derive(Debug, Default)]
pub(super) struct Fixtures {
    /// By repository and tag, and by repository and digest.
    images: BTreeMap<String, Packed>,
    providers: BTreeMap<String, ProviderFixture>,
    /// What is wrong with a fixture. It might have been the one that answers, so none does.
    fault: Option<String>,
}

#[derive(Debug)]
struct ProviderFixture {
    /// The response without its items.
    rest: Value,
    items: BTreeMap<String, Value>,
}

impl Fixtures {
    pub(super) fn add(&mut self, fixture: &Packed) {
        if let Some(fault) = check(fixture).err().into_iter().flatten().next() {
            self.fault = Some(format!("the fixture {} is invalid: {fault}", quoted(fixture.name())));
        } else if fixture.kind() == PROVIDER_RESPONSE {
            let mut rest = fixture.unpacked().get("response").cloned().unwrap_or_else(|| json!({}));
            let listed = rest["items"].take();
            let items = items(&listed).map(|item| (text(&item["key"]).to_owned(), item.clone())).collect();
            self.providers.insert(fixture.name().to_owned(), ProviderFixture { rest, items });
        } else if let Ok(Reference { repository, tag, digest }) = Reference::of_image(fixture.name()) {
            for version in tag.into_iter().chain(digest) {
                self.images.insert(format!("{repository} {version}"), fixture.clone());
            }
        }
    }

    pub(super) fn has_images(&self) -> bool {
        !self.images.is_empty() || self.fault.is_some()
    }

    pub(super) fn ask_provider(&self, provider: &str, keys: &[String]) -> Result<Found, String> {
        self.fault.clone().map_or(Ok(()), Err)?;
        let lacking = |key: &str| {
            let example =
                example(PROVIDER_RESPONSE, provider, "response", json!({"items": [{"key": key, "value": "…"}]}));
            format!("no {PROVIDER_RESPONSE} among the files has the key {}; add one such as {example}", quoted(key))
        };
        let fixture = self.providers.get(provider);
        let mut response = fixture.map_or_else(|| json!({}), |fixture| fixture.rest.clone());
        if response["systemError"].is_null() {
            let mut seen = BTreeSet::new();
            let item =
                |key: &String| fixture.and_then(|fixture| fixture.items.get(key)).cloned().ok_or_else(|| lacking(key));
            response["items"] = keys.iter().filter(|key| seen.insert(*key)).map(item).collect::<Result<_, _>>()?;
        }
        let mut answer = ProviderAnswer { status_code: 200, idempotent: true, ..ProviderAnswer::default() };
        answer.add(Response::deserialize(response).map_err(|error| error.to_string())?);
        Ok(answer.into_objects())
    }

    pub(super) fn look_up_image(&self, ImageLookup { reference, question, .. }: &ImageLookup) -> Result<Found, String> {
        self.fault.clone().map_or(Ok(()), Err)?;
        let Some(packed) = self.images.get(&format!("{} {}", reference.repository, reference.version())) else {
            let digest = reference.digest.clone().unwrap_or_else(|| format!("sha256:{:064}", 0));
            let name = format!("{}:{}@{digest}", reference.repository, reference.tag.as_deref().unwrap_or("latest"));
            let example = example(IMAGE, &name, "signatures", json!([]));
            return Err(format!("no {IMAGE} among the files stands in for it; add one such as {example}"));
        };
        let fixture = packed.unpacked();
        if let Some(error) = fixture["error"].as_str() {
            return Err(error.to_owned());
        }
        let mut answer = match question {
            Question::Image { .. } if fixture["manifest"].is_null() && fixture["config"].is_null() => {
                return Err(format!("the fixture {} has neither a manifest nor a config", quoted(packed.name())));
            }
            Question::Image { .. } => {
                json!({"index": fixture["index"], "manifest": fixture["manifest"], "config": fixture["config"]})
            }
            Question::Signatures(question) => signatures(&fixture, question),
        };
        answer["repository"] = reference.repository.to_string().into();
        answer["digest"] = packed.name().split_once('@').map(|(_, digest)| digest).into();
        Ok(Found::from_iter([answer.to_string()]))
    }
}

fn example(kind: &str, name: &str, field: &str, value: Value) -> Value {
    json!({"apiVersion": API_VERSION, "kind": kind, "metadata": {"name": name}, field: value})
}

/// As from a registry, an entry with a key is listed once for each of the guest's texts that holds that key.
fn signatures(fixture: &Value, question: &SignatureQuestion) -> Value {
    let squeezed = |pem: &str| pem.split_whitespace().collect::<String>();
    let verified = |entry: &Value| {
        let mut entry = entry.clone();
        if let Some(fields) = entry.as_object_mut().filter(|_| !question.predicates) {
            fields.remove("predicate");
        }
        let Some(key) = entry["publicKey"].as_str().map(squeezed) else { return vec![entry] };
        let with_key = |given: &String| {
            entry["publicKey"] = given.as_str().into();
            entry.clone()
        };
        question.public_keys.iter().filter(|given| squeezed(given).contains(&key)).map(with_key).collect()
    };
    let is_asked = |entry: &&Value| question.attestations.iter().any(|wanted| entry["predicateType"] == *wanted);
    json!({
        "signatures": items(&fixture["signatures"]).flat_map(verified).collect::<Value>(),
        "attestations": items(&fixture["attestations"]).filter(is_asked).flat_map(verified).collect::<Value>(),
        "rejected": [],
    })
}
