//! What templates render for, and where their failures are.

use std::{collections::HashSet, sync::Arc};

use serde_json::Value;
use witgate_api::model::Source;
use witgate_evaluate::{Failure, LoadedTemplate, RenderError};
use witgate_manifest::{Error, Manifest};
use witgate_semantics::bare_namespace;

use super::{Offline, Scene, describe};

impl Scene {
    /// `objects` as a cluster would hold them: each once, in its namespace, and with the Namespaces that tenants'
    /// templates are in.
    pub(crate) fn subjects(&self, objects: &[Manifest], templates: &[Arc<LoadedTemplate>]) -> Vec<Arc<Value>> {
        let kinds: HashSet<_> = templates.iter().map(|template| template.template().for_each.kind()).collect();
        let own_namespaces = templates.iter().filter_map(|template| template.id().namespace.as_ref());
        let assumed = own_namespaces.map(|name| bare_namespace(name));
        let written =
            objects.iter().filter(|object| kinds.contains(object.kind())).map(|object| self.as_stored(object));
        let mut subjects: Vec<Value> = assumed.chain(written).collect();
        let mut seen = HashSet::new();
        subjects.reverse();
        subjects.retain(|subject| seen.insert(describe(subject)));
        subjects.into_iter().rev().map(Arc::new).collect()
    }

    pub(crate) fn as_stored(&self, object: &Manifest) -> Value {
        self.world.as_stored(&object.value.unpacked(), self.home.as_deref().unwrap_or("default"))
    }
}

impl Offline {
    /// At the line of the source, where the engine names one.
    pub(crate) fn locate_failure(&self, template: &LoadedTemplate, subject: &Value, error: &RenderError) -> Error {
        let site = &self.manifests[template.id()].site;
        let cause = |message: &dyn std::fmt::Display| format!("rendering for {}: {message}", describe(subject));
        let in_source = match (&template.template().source, error) {
            (Source::Inline(program), RenderError::Guest(Failure::Reported(message))) => {
                // Where each file is a template of its own, the message starts with its name.
                let named = program
                    .files
                    .iter()
                    .find_map(|file| Some((file, message.strip_prefix(&*file.name)?.strip_prefix(": ")?)));
                let (file, message) =
                    named.map_or((program.files.first(), &**message), |(file, rest)| (Some(file), rest));
                file.zip(split_line(message))
            }
            _ => None,
        };
        match in_source {
            Some((file, (line, rest))) => site.error_in_text(&file.name, (line, 0), cause(&rest)),
            None => site.error("spec.source", cause(error)),
        }
    }
}

/// Splits an engine's `line 3: cause`.
fn split_line(message: &str) -> Option<(usize, &str)> {
    let (line, cause) = message.strip_prefix("line ")?.split_once(": ")?;
    Some((line.parse().ok()?, cause))
}
