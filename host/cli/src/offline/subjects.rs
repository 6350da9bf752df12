//! What templates render for, and where their failures are.

use std::{collections::HashSet, sync::Arc};

use k8s_openapi::apimachinery::pkg::apis::meta::v1::LabelSelector;
use serde_json::Value;
use witgate_api::model::Source;
use witgate_evaluate::{Failure, LoadedTemplate, RenderError};
use witgate_manifest::Error;
use witgate_semantics::{NAMESPACE_NAME_LABEL, bare_namespace};

use super::{Offline, describe, namespaces::NamespaceNeeded};

impl Offline {
    /// The objects as a cluster would hold them: each once, in its namespace, and with the Namespaces that tenants'
    /// templates are in. `home` is the namespace of the objects that name none.
    pub(crate) fn subjects(&self, home: &str) -> Result<Vec<Arc<Value>>, Error> {
        let mut subjects = Vec::new();
        for template in &self.templates {
            subjects.extend(self.assumed_namespace(template)?);
        }
        let kinds: HashSet<_> = self.templates.iter().map(|template| template.template().for_each.kind()).collect();
        let written = self.objects.iter().filter(|object| kinds.contains(object.kind()));
        subjects.extend(written.map(|object| self.store.files.as_stored(&object.value.unpacked(), home)));
        let mut seen = HashSet::new();
        subjects.reverse();
        subjects.retain(|subject| seen.insert(describe(subject)));
        Ok(subjects.into_iter().rev().map(Arc::new).collect())
    }

    /// A tenant's Namespace, unless the template selects it by what only the real one can tell.
    fn assumed_namespace(&self, template: &LoadedTemplate) -> Result<Option<Value>, Error> {
        let id = template.id();
        let for_each = &template.template().for_each;
        let Some(name) = &id.namespace else { return Ok(None) };
        let keys = |selector: &Option<LabelSelector>| -> Vec<String> {
            let Some(LabelSelector { match_labels, match_expressions }) = selector.clone() else { return Vec::new() };
            let of_expressions = match_expressions.into_iter().flatten().map(|expression| expression.key);
            match_labels.unwrap_or_default().into_keys().chain(of_expressions).collect()
        };
        let depends = keys(&for_each.label_selector).iter().any(|key| key != NAMESPACE_NAME_LABEL)
            || !keys(&for_each.annotation_selector).is_empty();
        if depends && for_each.kind() == "Namespace" && self.store.files.held_namespace(name).is_none() {
            let needed = NamespaceNeeded { dependent: id.clone(), name: name.clone() };
            return Err(self.manifests[id].site.error("spec.forEach", needed));
        }
        Ok(Some(bare_namespace(name)))
    }

    /// Places the error at a line of the source, if the engine names one.
    pub(crate) fn locate_failure(&self, template: &LoadedTemplate, subject: &Value, error: &RenderError) -> Error {
        let site = &self.manifests[template.id()].site;
        let cause = |message: &dyn std::fmt::Display| format!("rendering for {}: {message}", describe(subject));
        let in_source = match (&template.template().source, error) {
            (Source::Inline(program), RenderError::Guest(Failure::Reported(message))) => {
                // Where each file is a template of its own, the message starts with its name.
                let without_name = |name: &str| message.strip_prefix(name)?.strip_prefix(": ");
                match program.files.iter().find_map(|file| Some((file, without_name(&file.name)?))) {
                    Some((file, rest)) => Some(file).zip(split_line(rest)),
                    None => program.files.first().zip(split_line(message)),
                }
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
