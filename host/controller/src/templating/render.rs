//! One render. What it has read from Secrets is kept out of messages.

use parking_lot::Mutex;
use serde_json::Value;
use witgate_api::model::{Principal, Source, Template, Upkeep};
use witgate_evaluate::{
    Evaluator, Failure, Freshness, LoadedTemplate, Lookup, RenderError, Rendered, World, WorldError,
};
use witgate_reconcile::{Desired, Digester, ObjectKey, Problem, Reason, prepare};

use crate::world::{HookedWorld, LookupHook, LookupResult};

const WITHHELD: &str = "the details are withheld, since the render read a Secret; `witgate render` shows them on files";

/// Why a subject has no new output.
pub(crate) struct RenderFailure {
    pub(crate) problem: Problem,
    /// Whether it may pass though none of the watched inputs changes.
    pub(crate) may_pass: bool,
}

impl RenderFailure {
    pub(crate) fn new(reason: Reason, message: impl Into<String>, may_pass: bool) -> Self {
        Self { problem: Problem::new(reason, message), may_pass }
    }
}

/// Renders one subject and prepares the objects.
pub(crate) async fn render(
    evaluator: &Evaluator,
    world: &dyn World,
    template: &LoadedTemplate,
    subject: &Value,
    upkeep: &Upkeep,
    digester: &Digester,
) -> Result<Vec<Desired>, RenderFailure> {
    let of_subject = ObjectKey::of(subject).is("", "Secret").then(|| outline(subject));
    let secrets = SecretReads(Mutex::new(Vec::from_iter(of_subject)));
    let Rendered { objects, files, .. } = evaluator.render(template, subject, &HookedWorld(world, &secrets)).await;
    let public = secrets.public_text(template.template(), subject);
    let read_secret = public.is_some();
    let objects = objects.map_err(|error| explain(&error, read_secret))?;
    prepare(objects.into_iter().zip(files), upkeep, digester, public.as_deref()).map_err(|problem| {
        let message = if read_secret { format!("the output is malformed; {WITHHELD}") } else { problem.message };
        RenderFailure::new(Reason::RenderFailed, message, false)
    })
}

fn explain(error: &RenderError, read_secret: bool) -> RenderFailure {
    let from_world = match error {
        RenderError::World(cause) | RenderError::Guest(Failure::Lookup { cause, .. }) => Some(cause),
        _ => None,
    };
    let reason = match from_world {
        _ if error.is_transient() => Reason::Unavailable,
        Some(WorldError::MissingKind { .. }) => Reason::MissingKind,
        Some(WorldError::Forbidden(_)) => Reason::Forbidden,
        _ => Reason::RenderFailed,
    };
    let message = match error {
        RenderError::Guest(Failure::Breach(_)) => error.to_string(),
        _ if !read_secret => error.to_string(),
        RenderError::Guest(Failure::Lookup { .. }) => format!("a lookup failed; {WITHHELD}"),
        RenderError::Output { position, .. } => format!("rendered object {position} is refused; {WITHHELD}"),
        _ => format!("the template failed; {WITHHELD}"),
    };
    let may_pass = from_world.is_some() || error.is_transient();
    RenderFailure::new(reason, message, may_pass)
}

/// The names and keys of the Secrets that a render has read.
struct SecretReads(Mutex<Vec<String>>);

impl SecretReads {
    /// If a Secret was read, the text that owes nothing to its values.
    fn public_text(self, template: &Template, subject: &Value) -> Option<String> {
        let mut texts = Some(self.0.into_inner()).filter(|secrets| !secrets.is_empty())?;
        texts.push(template.parameters.to_string());
        texts.extend(["name", "namespace", "labels"].map(|field| subject["metadata"][field].to_string()));
        if let Source::Inline(program) = &template.source {
            texts.extend(program.files.iter().map(|file| file.text.clone()));
        }
        Some(texts.join(" "))
    }
}

impl LookupHook for SecretReads {
    async fn lookup(
        &self,
        world: &dyn World,
        as_whom: &Principal,
        lookup: &Lookup,
        freshness: Freshness,
    ) -> LookupResult {
        let found = world.lookup(as_whom, lookup, freshness).await?;
        if lookup.kind == "Secret" {
            self.0.lock().extend(found.iter().map(|secret| outline(&secret.parse().unwrap_or_default())));
        }
        Ok(found)
    }
}

fn outline(secret: &Value) -> String {
    let names = ["name", "namespace"].into_iter().filter_map(|field| secret["metadata"][field].as_str());
    let keys = secret["data"].as_object().into_iter().flat_map(|data| data.keys().map(String::as_str));
    names.chain(keys).collect::<Vec<_>>().join(" ")
}
