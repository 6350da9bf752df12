//! Notes whether a render has read a Secret, and what text it had from elsewhere.

use std::sync::Arc;

use parking_lot::Mutex;
use serde_json::Value;
use witgate_api::model::{Principal, Source, Template};
use witgate_evaluate::{Lookup, World};
use witgate_reconcile::ObjectKey;

use crate::services::Answer;

pub(crate) struct Discreet<'a> {
    world: &'a dyn World,
    /// The names and keys of the Secrets that were read.
    secrets: Mutex<Vec<String>>,
}

impl<'a> Discreet<'a> {
    pub(crate) fn new(world: &'a dyn World, subject: &Value) -> Self {
        let secrets = ObjectKey::of(subject).is("", "Secret").then(|| outline(subject));
        Self { world, secrets: Mutex::new(Vec::from_iter(secrets)) }
    }

    /// If a Secret was read, the text that owes nothing to its values.
    pub(crate) fn public_text(self, template: &Template, subject: &Value) -> Option<String> {
        let mut texts = Some(self.secrets.into_inner()).filter(|secrets| !secrets.is_empty())?;
        texts.push(template.parameters.to_string());
        texts.extend(["name", "namespace", "labels"].map(|field| subject["metadata"][field].to_string()));
        if let Source::Inline(program) = &template.source {
            texts.extend(program.files.iter().map(|file| file.text.clone()));
        }
        Some(texts.join(" "))
    }
}

fn outline(secret: &Value) -> String {
    let names = ["name", "namespace"].into_iter().filter_map(|field| secret["metadata"][field].as_str());
    let keys = secret["data"].as_object().into_iter().flat_map(|data| data.keys().map(String::as_str));
    names.chain(keys).collect::<Vec<_>>().join(" ")
}

impl World for Discreet<'_> {
    fn namespace<'a>(&'a self, name: &'a str) -> Answer<'a, Option<Arc<Value>>> {
        self.world.namespace(name)
    }

    fn is_namespaced<'a>(&'a self, api_version: &'a str, kind: &'a str) -> Answer<'a, bool> {
        self.world.is_namespaced(api_version, kind)
    }

    fn lookup<'a>(&'a self, as_whom: &'a Principal, lookup: &'a Lookup) -> Answer<'a, Vec<String>> {
        Box::pin(async move {
            let found = self.world.lookup(as_whom, lookup).await?;
            let secrets = found.iter().filter(|_| lookup.kind == "Secret");
            self.secrets.lock().extend(secrets.map(|secret| outline(&secret.parse().unwrap_or_default())));
            Ok(found)
        })
    }
}
