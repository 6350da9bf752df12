use std::{
    sync::Arc,
    time::{Instant, SystemTime},
};

use itertools::Itertools;
use kube::core::{Selector, SelectorExt};
use serde_json::Value;
use witgate_api::{
    model::{Id, Program, Template},
    resources::Ownership,
};
use witgate_sandbox::GuestKind;
use witgate_semantics::{
    kubernetes::{items, text},
    names::group_of,
    output::{self, Printed, Reach, home_of},
    string_map,
};

use crate::{
    Code, Evaluator, Failure, Freshness, Glob, LoadError, Lookup, World, WorldError, creation_of,
    guest::Guest,
    matching::{Selection, selector},
    run::{CallContext, FinishedJob, seed_of_subject},
    schedule::Work,
};

/// A template whose code and selectors have been checked.
#[derive(Debug)]
pub struct LoadedTemplate {
    template: Template,
    selection: Selection,
    of_companion: Option<Selector>,
    guest: Arc<Guest>,
    /// A guest for each file of the source, where it matters which one an object came from.
    by_file: Vec<Arc<Guest>>,
}

/// What a template made of one subject.
#[derive(Clone, Debug)]
pub struct Rendered {
    /// Each has an apiVersion, a kind, a name and, if namespaced, a namespace that the template may write to. A kind
    /// that the world does not know is taken for namespaced, so whoever applies it has to check that.
    pub objects: Result<Vec<Value>, RenderError>,
    /// For each object, the position of the source's file that made it. It is 0 unless a field rule names a file.
    pub files: Vec<usize>,
    /// What the result depends on, a failed one too.
    pub queries: Vec<Lookup>,
    pub log: String,
}

#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum RenderError {
    #[error("{}{}", if matches!(.0, Failure::Reported(_)) { "" } else { "the template " }, .0)]
    Guest(#[from] Failure),
    /// `position` counts from 1. `problem` may quote the output.
    #[error("rendered object {position} {problem}")]
    Output { position: usize, problem: String },
    #[error(transparent)]
    World(#[from] WorldError),
}

impl RenderError {
    /// Whether the same render could succeed later with nothing changed.
    pub fn is_transient(&self) -> bool {
        match self {
            Self::Guest(failure) => failure.is_transient(),
            Self::World(error) => matches!(error, WorldError::Unavailable(_)),
            Self::Output { .. } => false,
        }
    }
}

impl From<output::Error> for RenderError {
    fn from(error: output::Error) -> Self {
        match error {
            output::Error::Breach(breach) => Self::Guest(breach.into()),
            output::Error::Object { position, problem } => Self::Output { position, problem },
        }
    }
}

impl Evaluator {
    pub async fn load_template(&self, template: Template, code: Code) -> Result<Arc<LoadedTemplate>, LoadError> {
        let selection = Selection::new(&template.for_each, template.upkeep.names)?;
        let of_companion = template.companion.as_ref().map(|wanted| selector(wanted.selector_origin, &wanted.selector));
        let of_companion = of_companion.transpose()?.flatten();
        let load =
            |code| self.load_guest(GuestKind::Template, &template.id, template.principal(), code, &template.parameters);
        let guest = load(code.clone()).await?;
        let mut by_file = Vec::new();
        if let Code::Inline(whole) = code
            && template.upkeep.fields.iter().any(|rule| rule.file.is_some())
        {
            for file in &whole.files {
                let part =
                    Program { language: whole.language, dialect: whole.dialect.clone(), files: vec![file.clone()] };
                by_file.push(load(Code::Inline(Arc::new(part))).await?);
            }
        }
        Ok(Arc::new(LoadedTemplate { template, selection, of_companion, guest, by_file }))
    }

    /// The guest's clock stands at the subject's creation and its seed follows from the subject's name, so the same
    /// inputs always render the same objects.
    #[tracing::instrument(level = "debug", skip_all, fields(template = %template.template.id))]
    pub async fn render(&self, template: &LoadedTemplate, subject: &Value, world: &dyn World) -> Rendered {
        let mut rendered =
            Rendered { objects: Ok(Vec::new()), files: Vec::new(), queries: Vec::new(), log: String::new() };
        rendered.objects = self.objects_of(template, subject, world, &mut rendered).await;
        rendered
    }

    /// Fills in the rest of `rendered` on the way.
    async fn objects_of(
        &self,
        loaded: &LoadedTemplate,
        subject: &Value,
        world: &dyn World,
        rendered: &mut Rendered,
    ) -> Result<Vec<Value>, RenderError> {
        let LoadedTemplate { template, guest, by_file, .. } = loaded;
        let deadline = Instant::now() + self.limits().request_time;
        if !loaded.has_companion(subject, world, &mut rendered.queries).await? {
            return Ok(Vec::new());
        }
        let home = template.id.namespace.as_deref().or_else(|| home_of(subject));
        let now = creation_of(subject).map_or(SystemTime::UNIX_EPOCH, SystemTime::from);
        let seed = seed_of_subject(home, subject["metadata"]["name"].as_str());
        let context = CallContext { now, seed, home, requester: None, world };
        let guests = if by_file.is_empty() { std::slice::from_ref(guest) } else { by_file };
        let input: Arc<str> = subject.to_string().into();
        let jobs = guests.iter().map(|guest| context.job(guest, input.clone(), Work::Background, deadline)).collect();
        let mut results: Vec<Result<Vec<String>, Failure>> = Vec::new();
        for (file, FinishedJob { result, log, record }) in self.run(jobs, context).await.into_iter().enumerate() {
            rendered.files.extend(std::iter::repeat_n(file, result.as_ref().map_or(0, Vec::<String>::len)));
            rendered.queries.extend(record.lookups);
            rendered.log.push_str(&log);
            results.push(result);
        }
        let texts: Vec<String> = results.into_iter().flatten_ok().try_collect()?;

        let printed = Printed::read(&texts, self.limits())?;
        let mut namespaced = Vec::new();
        for (api_version, kind) in printed.types() {
            namespaced.push(match world.is_namespaced(api_version, kind).await {
                Err(WorldError::MissingKind { .. }) => true,
                known => known?,
            });
        }
        let reach = match (&template.id.namespace, template.other_namespaces) {
            (Some(_), _) => Reach::Tenant,
            (None, false) => Reach::Subject { opt_in: "spec.allowOtherNamespaces" },
            (None, true) => Reach::Anywhere,
        };
        let edited = (template.upkeep.ownership == Ownership::Fields).then_some(subject);
        Ok(printed.into_placed(&namespaced, reach, home, edited)?)
    }
}

impl LoadedTemplate {
    pub fn template(&self) -> &Template {
        &self.template
    }

    pub fn id(&self) -> &Id {
        &self.template.id
    }

    /// `sha256:…` of the component or the source.
    pub fn digest(&self) -> &str {
        self.guest.digest()
    }

    /// Whether `subject` is of the template's kind, in its reach, and chosen by its selectors.
    pub fn selects(&self, subject: &Value) -> bool {
        let for_each = &self.template.for_each;
        subject["kind"] == for_each.kind()
            && subject["apiVersion"].as_str().map(group_of) == Some(group_of(for_each.api_version()))
            && self.id().namespace.as_deref().is_none_or(|tenant| home_of(subject) == Some(tenant))
            && !Glob::any_matches(&self.template.skipped, text(&subject["metadata"]["name"]))
            && self.selection.matches(subject)
    }

    /// Whether `subject` has the companion that the template asks for, if any. This goes by lookups, which are added to
    /// `asked`, so a controller renders again when a companion changes.
    async fn has_companion(
        &self,
        subject: &Value,
        world: &dyn World,
        asked: &mut Vec<Lookup>,
    ) -> Result<bool, Failure> {
        let Some(companion) = &self.template.companion else { return Ok(true) };
        let mut names: Vec<_> = items(&subject[companion.listed_in]).filter_map(Value::as_str).map(Some).collect();
        if names.is_empty() {
            names.push(None);
        }
        // Objects in files may have no UID.
        let identity = if subject["metadata"]["uid"].is_string() { "uid" } else { "name" };
        let selector = self.of_companion.as_ref();
        let fits = |candidate: Value| {
            candidate[companion.reference][identity] == subject["metadata"][identity]
                && companion.equals.iter().all(|(field, value)| candidate[*field] == **value)
                && selector.is_none_or(|selector| selector.matches(&string_map(&candidate[companion.selected_field])))
        };
        for name in names {
            let lookup = Lookup::new(companion.api_version, companion.kind, None, name);
            asked.push(lookup.clone());
            let found = world.lookup(&self.guest.principal, &lookup, Freshness::Watched).await;
            let found = found.map_err(|cause| Failure::of_lookup(&lookup, cause))?;
            if found.iter().filter_map(|json| json.parse().ok()).any(&fits) {
                return Ok(true);
            }
        }
        Ok(false)
    }
}
