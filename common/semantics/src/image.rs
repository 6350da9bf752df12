//! A guest's questions about an image, which travel as lookups and are answered from the image's registry.
//!
//! The query's selector is the guest's argument as JSON: a reference, or a map with one under `image`. Every language
//! passes its argument on as it is, so this is the one place that checks it.

mod pod;
mod reference;

use std::fmt;

pub use pod::{PodSpec, PullSecrets};
pub use reference::{InvalidReference, Reference, Repository, is_digest};
use serde_json::{Value, json};

use crate::{
    kubernetes::{items, text},
    names::{self, quoted},
    schema,
};

/// No API server serves it.
pub const API_VERSION: &str = "images.witgate.dev/v1";
pub const GROUP: &str = "images.witgate.dev";
/// The kind of the query for a digest, a manifest and a config.
pub const IMAGE: &str = "Image";
/// The kind of the query for the signatures and attestations that verify.
pub const SIGNATURES: &str = "Signatures";

const LONGEST_ARGUMENT: usize = 64 << 10;
/// Of the keys, the predicate types and the pull secrets in one lookup.
const LONGEST_LIST: usize = 16;

/// A question that has been accepted.
#[derive(Clone, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct ImageLookup {
    pub reference: Reference,
    pub question: Question,
    /// Those of the object that is judged. The host sets them, so a guest cannot name a Secret of that namespace.
    pub of_pod: PullSecrets,
    /// The pull secrets that the guest names, which are in its owner's namespace.
    pub pull_secrets: Vec<String>,
    /// The argument as the guest wrote it.
    pub(crate) asked: String,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub enum Question {
    /// `platform` picks a manifest from an index.
    Image {
        platform: Option<String>,
    },
    Signatures(SignatureQuestion),
}

#[derive(Clone, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct SignatureQuestion {
    /// In PEM.
    pub public_keys: Vec<String>,
    /// The predicate types of the attestations to list.
    pub attestations: Vec<String>,
    /// Whether those come with their predicates, which can be large.
    pub predicates: bool,
}

impl ImageLookup {
    pub(crate) fn new(kind: &str, asked: &str) -> Result<Self, String> {
        if asked.len() > LONGEST_ARGUMENT {
            return Err(format!("the argument of a lookup of an image is longer than {LONGEST_ARGUMENT} bytes"));
        }
        // Each key is tried on each signature, and one text may hold several.
        if asked.matches("-----BEGIN").count() > LONGEST_LIST {
            return Err(format!("a lookup of signatures takes at most {LONGEST_LIST} keys"));
        }
        let mut argument: Value = asked.parse().map_err(|_| "the argument of a lookup of an image is not JSON")?;
        if argument.is_string() {
            argument = json!({"image": argument});
        }
        schema::check(&schema_of(kind)?, &argument).map_err(|faults| {
            schema::below("argument", faults).iter().take(1).map(ToString::to_string).collect::<String>()
        })?;
        let list = |field| Vec::from_iter(items(&argument[field]).map(|item| text(item).to_owned()));
        let (image, pull_secrets) = (text(&argument["image"]), list("pullSecrets"));
        let reference = Reference::of_image(image)
            .map_err(|cause| format!("{} is not an image's reference: {cause}", quoted(image)))?;
        if let Some(name) = pull_secrets.iter().find(|name| !names::is_subdomain(name)) {
            return Err(format!("{} cannot be the name of a Secret", quoted(name)));
        }
        let question = match kind {
            IMAGE => Question::Image { platform: argument["platform"].as_str().map(str::to_owned) },
            _ => Question::Signatures(SignatureQuestion {
                public_keys: list("publicKeys"),
                attestations: list("attestations"),
                predicates: argument["predicates"] == true,
            }),
        };
        Ok(Self { reference, question, of_pod: PullSecrets::default(), pull_secrets, asked: asked.to_owned() })
    }
}

/// Whether a query asks for signatures, and for no attestation's content.
pub fn is_only_of_signers(api_version: &str, kind: &str, asked: Option<&str>) -> bool {
    let question = || ImageLookup::new(kind, asked?).ok().map(|lookup| lookup.question);
    api_version == API_VERSION && matches!(question(), Some(Question::Signatures(asked)) if !asked.predicates)
}

fn schema_of(kind: &str) -> Result<Value, String> {
    let text = json!({"type": "string"});
    let list = json!({"type": "array", "items": text, "maxItems": LONGEST_LIST});
    let mut fields = match kind {
        IMAGE => json!({"platform": text}),
        SIGNATURES => json!({"publicKeys": list, "attestations": list, "predicates": {"type": "boolean"}}),
        _ => return Err(format!("{API_VERSION} has the kinds {IMAGE} and {SIGNATURES}, and not {}", quoted(kind))),
    };
    (fields["image"], fields["pullSecrets"]) = (text, list);
    Ok(json!({"type": "object", "properties": fields, "required": ["image"], "additionalProperties": false}))
}

impl fmt::Display for ImageLookup {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.question {
            Question::Image { .. } => write!(f, "the image {}", self.reference),
            Question::Signatures(_) => write!(f, "the signatures of {}", self.reference),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_argument_is_a_reference_or_a_map_of_known_fields() {
        let read = |kind, argument: Value| ImageLookup::new(kind, &argument.to_string());
        assert_eq!(read(IMAGE, json!("nginx:1")).unwrap().to_string(), "the image docker.io/library/nginx:1");
        for (kind, argument, cause) in [
            (SIGNATURES, json!({"image": "a", "publicKey": []}), r#"argument.publicKey: unknown field; did you mean"#),
            (IMAGE, json!({"image": "a", "publicKeys": []}), "argument.publicKeys: unknown field"),
            (IMAGE, json!({"platform": "linux/arm64"}), "argument.image: is required"),
            (SIGNATURES, json!({"image": "a", "publicKeys": vec![""; 17]}), "argument.publicKeys: "),
            (IMAGE, json!("example.com/../a"), "is not an image's reference"),
            (IMAGE, json!({"image": "a", "pullSecrets": ["b/c"]}), "cannot be the name of a Secret"),
            (IMAGE, json!("a".repeat(LONGEST_ARGUMENT)), "is longer than"),
            ("Manifest", json!("a"), "has the kinds Image and Signatures"),
        ] {
            let error = read(kind, argument).unwrap_err();
            assert!(error.contains(cause), "{error}");
        }
    }
}
