//! Runs a guest's function natively, for `cargo test`.
//!
//! ```
//! use witgate_sdk::{prelude::*, testing::Case};
//!
//! fn review(request: &Request, _: NoParameters) -> Result<Verdict> {
//!     Ok(if request.name().len() > 5 { Verdict::deny("the name is too long") } else { Verdict::allow() })
//! }
//!
//! let pod = json!({"apiVersion": "v1", "kind": "Pod", "metadata": {"name": "lengthy"}});
//! assert_eq!(Case::new(pod).review(review).unwrap().messages, ["the name is too long"]);
//! ```

use serde::de::DeserializeOwned;
use serde_json::{Value, json};

use crate::{
    Claim, Claimant, Metadata, Request, Result, Subject, Verdict,
    export::{
        self,
        types::{Answer, Query, RenderStep, ReviewStep},
    },
    registry, selector,
};

/// The default of witgate's `lookup-rounds` limit.
const LOOKUP_ROUNDS: usize = 32;

/// An object to judge or render for, and the world around it.
#[derive(Clone, Debug)]
#[must_use]
pub struct Case {
    request: Value,
    parameters: Value,
    existing: Vec<Value>,
    images: Vec<(String, Value)>,
}

/// What a policy made of a [`Case`].
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Outcome {
    /// Empty when the request is allowed.
    pub messages: Vec<String>,
    /// With the policy's patch applied.
    pub object: Value,
}

impl Outcome {
    pub fn is_allowed(&self) -> bool {
        self.messages.is_empty()
    }
}

impl Case {
    /// A request to create `object`, or `object` as a template's subject.
    pub fn new(object: Value) -> Self {
        let api_version = object["apiVersion"].as_str().unwrap_or_default();
        let (group, version) = api_version.split_once('/').unwrap_or(("", api_version));
        let request = json!({
            "operation": "CREATE",
            "kind": {"group": group, "version": version, "kind": object["kind"]},
            "name": object["metadata"]["name"],
            "namespace": object["metadata"]["namespace"],
            "object": object,
        });
        Self { request, parameters: json!({}), existing: Vec::new(), images: Vec::new() }
    }

    pub fn parameters(self, parameters: Value) -> Self {
        Self { parameters, ..self }
    }

    /// Makes it a request to update `old`.
    pub fn updating(self, old: Value) -> Self {
        self.field("operation", json!("UPDATE")).field("oldObject", old)
    }

    /// Sets any field of the request, such as `userInfo` or `namespaceObject`.
    pub fn field(mut self, name: &str, value: Value) -> Self {
        self.request[name] = value;
        self
    }

    /// Adds an object for lookups to find.
    pub fn existing(mut self, object: Value) -> Self {
        self.existing.push(object);
        self
    }

    /// Answers both lookups of the image that is named exactly so. `answer` has the fields of an
    /// [`ImageDetails`](crate::ImageDetails) or of [`Signatures`](crate::Signatures) that the guest reads.
    pub fn image(mut self, reference: &str, answer: Value) -> Self {
        self.images.push((reference.to_owned(), answer));
        self
    }

    pub fn review<P: DeserializeOwned>(&self, policy: impl Fn(&Request, P) -> Result<Verdict>) -> Result<Outcome> {
        let request = self.request.to_string();
        let verdict = self.rounds(|parameters, answers| {
            Ok(match export::review(&policy, &request, parameters, answers)? {
                ReviewStep::Done(verdict) => Ok(verdict),
                ReviewStep::Needs(queries) => Err(queries),
            })
        })?;
        let mut object = self.request["object"].clone();
        if let Some(patch) = verdict.patch {
            json_patch::patch(&mut object, &serde_json::from_str::<json_patch::Patch>(&patch)?)?;
        }
        Ok(Outcome { messages: verdict.violations.into_iter().map(|violation| violation.message).collect(), object })
    }

    /// The keys that the object claims, in order and without repeats. `witgate verify` tests how they clash.
    pub fn claims<P: DeserializeOwned>(
        &self,
        claims: impl Fn(&Claimant, P) -> Result<Vec<Claim>>,
    ) -> Result<Vec<Claim>> {
        let mut claimed = export::claims(claims, &self.request["object"].to_string(), &self.parameters.to_string())?;
        claimed.sort();
        claimed.dedup();
        Ok(claimed)
    }

    pub fn render<P: DeserializeOwned>(
        &self,
        template: impl Fn(&Subject, P) -> Result<Vec<Value>>,
    ) -> Result<Vec<Value>> {
        let subject = self.request["object"].to_string();
        let objects = self.rounds(|parameters, answers| {
            Ok(match export::render(&template, &subject, parameters, answers)? {
                RenderStep::Done(objects) => Ok(objects),
                RenderStep::Needs(queries) => Err(queries),
            })
        })?;
        objects.iter().map(|object| Ok(serde_json::from_str(object)?)).collect()
    }

    /// Runs `round` until it gives a result instead of queries.
    fn rounds<T>(&self, round: impl Fn(&str, Vec<Answer>) -> Result<Result<T, Vec<Query>>>) -> Result<T> {
        let parameters = self.parameters.to_string();
        let mut answers = Vec::new();
        for _ in 0..=LOOKUP_ROUNDS {
            match round(&parameters, answers.clone())? {
                Ok(result) => return Ok(result),
                Err(queries) => {
                    for query in queries {
                        answers.push(self.answer(query)?);
                    }
                }
            }
        }
        Err(format!("exceeded the lookup-rounds limit of {LOOKUP_ROUNDS}").into())
    }

    /// As a cluster's guest is answered. An object without a namespace is found from any.
    fn answer(&self, query: Query) -> Result<Answer> {
        if query.api_version == registry::API_VERSION {
            let asked: Value = query.label_selector.as_deref().unwrap_or_default().parse()?;
            let found = self.images.iter().rfind(|(reference, _)| asked["image"] == *reference);
            let (_, answer) = found.ok_or_else(|| format!("the case has no image {}", asked["image"]))?;
            return Ok(Answer { objects: vec![answer.to_string()], query });
        }
        let field = if self.request["object"]["kind"] == "Namespace" { "name" } else { "namespace" };
        let namespace = query.namespace.as_deref().or_else(|| query.name.as_ref().and(self.request[field].as_str()));
        let mut objects = Vec::new();
        for object in self
            .existing
            .iter()
            .filter(|object| object["apiVersion"] == query.api_version && object["kind"] == query.kind)
        {
            let text = object.to_string();
            let metadata = Metadata::of(&text)?;
            if namespace.is_none_or(|wanted| metadata.namespace.is_empty() || metadata.namespace == wanted)
                && query.name.as_ref().is_none_or(|wanted| metadata.name == *wanted)
                && query.label_selector.as_ref().is_none_or(|wanted| selector::matches(wanted, &metadata.labels))
            {
                objects.push(text);
            }
        }
        Ok(Answer { query, objects })
    }
}
