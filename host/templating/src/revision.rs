//! Puts a revision of a template in force.

use std::sync::Arc;

use kube::api::ApiResource;
use serde::{Deserialize, Serialize};
use serde_json::Value;
use tokio::sync::Semaphore;
use witgate_api::{
    model::{Id, Source, Template},
    resources::{ActiveTemplate, ModuleRevision},
};
use witgate_cluster::Target;
use witgate_evaluate::{Code, LoadError, LoadedTemplate};
use witgate_modules::{ModuleError, Pull};
use witgate_reconcile::{ObjectKey, Problem, Reason, Writer, definitions::Defined};

use crate::{
    Setup,
    budget::Budget,
    context::Context,
    definition::{Definition, to_model},
    feeds::Subscription,
    mailbox::{Mailbox, Why},
};

/// Renders at once for one template. A tenant's templates together stay within the evaluator's queue.
const CLUSTER_RENDERS: usize = 8;
const TENANT_RENDERS: usize = 2;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct Revision {
    pub(crate) generation: i64,
    pub(crate) spec: Value,
    /// Pinned, so that a module which the template no longer names cannot be swapped under an old revision.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub(crate) module: Option<ModuleRevision>,
    /// If the module was pulled.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub(crate) receipt: Option<String>,
}

pub(crate) struct Loaded {
    pub(crate) revision: Revision,
    pub(crate) template: Arc<LoadedTemplate>,
}

impl Loaded {
    pub(crate) fn status(&self) -> ActiveTemplate {
        let Revision { generation, module, .. } = &self.revision;
        ActiveTemplate { digest: self.template.digest().to_owned(), generation: *generation, module: module.clone() }
    }
}

/// `pull` is left holding the pull that the spec needs, if any.
pub(crate) async fn load_current(
    setup: &Setup,
    definition: &Definition,
    latest: Option<&Revision>,
    pull: &mut Option<Arc<Pull>>,
) -> Result<Loaded, Problem> {
    // Held to the end, so that a pull that is still wanted goes on.
    let _earlier = pull.take();
    let spec = definition.spec()?;
    let model = to_model(&definition.id, spec, &setup.configs)?;
    let owner = definition.id.owner();
    let (code, module) = match &model.source {
        Source::Oci(artifact) => {
            let earlier = latest.and_then(|latest| latest.receipt.as_deref().zip(latest.module.as_ref()));
            let started = setup.services.modules.pull(&model.principal(), artifact, earlier).map_err(module_problem)?;
            let module = pull.insert(started).revision().map_err(module_problem)?;
            (Code::Component(setup.services.modules.load(&owner, &module).await.map_err(module_problem)?), Some(module))
        }
        source => setup.services.modules.code(&owner, source).await.map_err(module_problem)?,
    };
    let receipt = pull.as_ref().map(|pull| pull.receipt().to_owned());
    let template = setup.services.evaluator.load_template(model, code).await.map_err(load_problem)?;
    Ok(Loaded {
        revision: Revision { generation: definition.generation(), spec: spec.clone(), module, receipt },
        template,
    })
}

pub(crate) async fn load_stored(setup: &Setup, id: &Id, revision: &Revision) -> Result<Loaded, Problem> {
    let model = to_model(id, &revision.spec, &setup.configs)?;
    let code = match &revision.module {
        Some(module) => setup.services.modules.load(&id.owner(), module).await.map(Code::Component),
        None => setup.services.modules.code(&id.owner(), &model.source).await.map(|(code, _)| code),
    };
    let template =
        setup.services.evaluator.load_template(model, code.map_err(module_problem)?).await.map_err(load_problem)?;
    Ok(Loaded { revision: revision.clone(), template })
}

pub(crate) fn module_problem(error: ModuleError) -> Problem {
    Problem::new(if error.is_transient() { Reason::Unavailable } else { Reason::LoadFailed }, error.to_string())
}

pub(crate) fn load_problem(error: LoadError) -> Problem {
    let reason = match &error {
        _ if error.is_transient() => Reason::Unavailable,
        LoadError::Spec(_) | LoadError::Parameters(_) => Reason::InvalidSpec,
        _ => Reason::LoadFailed,
    };
    Problem::new(reason, error.to_string())
}

/// Where a template's subjects are.
pub(crate) struct SubjectKind {
    pub(crate) resource: ApiResource,
    /// For a tenant, the namespace that its subjects are in.
    pub(crate) namespace: Option<String>,
    /// For a tenant whose one subject is its own Namespace, the name of that.
    pub(crate) own_namespace: Option<String>,
}

impl SubjectKind {
    pub(crate) async fn of(cluster: &witgate_cluster::Cluster, template: &Template) -> Result<Self, Problem> {
        let found = cluster.resolve(template.for_each.api_version(), template.for_each.kind()).await;
        let found = found.map_err(|error| Problem::from(error).about("spec.forEach"))?;
        let mut kind = Self { resource: found.api, namespace: None, own_namespace: None };
        match &template.id.namespace {
            None => {}
            Some(home) if found.namespaced => kind.namespace = Some(home.clone()),
            Some(home) if kind.is_namespace() => kind.own_namespace = Some(home.clone()),
            Some(_) => {
                let message =
                    "spec.forEach: a WasmTemplate renders for its own Namespace, or for a kind of object in it";
                return Err(Problem::new(Reason::InvalidSpec, message));
            }
        }
        Ok(kind)
    }

    pub(crate) fn is_namespace(&self) -> bool {
        self.resource.group.is_empty() && self.resource.kind == "Namespace"
    }

    pub(crate) fn includes(&self, key: &ObjectKey) -> bool {
        key.is(&self.resource.group, &self.resource.kind)
            && self.own_namespace.as_ref().is_none_or(|own| *own == key.name)
    }
}

/// A revision in force, with all that its subjects' passes share.
pub(crate) struct Active {
    pub(crate) loaded: Loaded,
    pub(crate) kind: SubjectKind,
    /// What defined that kind before its objects were listed.
    pub(crate) defined: Defined,
    /// No Role lets a tenant watch its own Namespace. For that subject this is only the signal to read it again.
    pub(crate) subjects: Subscription,
    pub(crate) writer: Writer,
    pub(crate) budget: Arc<Budget>,
    pub(crate) renders: Semaphore,
}

impl Active {
    /// Succeeds once the subjects have been listed.
    pub(crate) async fn start(context: &Arc<Context>, mailbox: &Arc<Mailbox>, loaded: Loaded) -> Result<Self, Problem> {
        let (cluster, template) = (&context.setup.services.cluster, loaded.template.template());
        let budget = context.budget(&template.id.owner());
        let writer = context.writer(&template.principal()).await?;
        let kind = SubjectKind::of(cluster, template).await?;
        let defined = Defined::read(cluster.client(), &kind.resource).await?;
        let target = Target::new(&kind.resource, kind.namespace.as_deref());
        let feed = match kind.is_namespace() {
            true => context.feeds.open(cluster.account(), target),
            false => context.feeds.open(&writer.account, target),
        };
        if let Err(problem) = feed.watch.synced().await.map_err(Problem::from) {
            if problem.reason == Reason::MissingKind {
                cluster.forget(&kind.resource.api_version);
            }
            return Err(problem.about("spec.forEach"));
        }
        let (context, mailbox) = (context.clone(), mailbox.clone());
        let subjects = feed.subscribe(None, kind.own_namespace.as_deref(), move |changed| match changed {
            Some(key) => {
                let chain = context.causes.after(context.reconciler.claims().holder(key));
                mailbox.wake(Arc::new(key.clone()), Why { render: false, chain });
            }
            None => mailbox.reload(),
        });
        let renders = Semaphore::new(if writer.namespace.is_some() { TENANT_RENDERS } else { CLUSTER_RENDERS });
        Ok(Self { loaded, kind, defined, subjects, writer, budget, renders })
    }

    pub(crate) fn template(&self) -> &Template {
        self.loaded.template.template()
    }

    /// Every object that may be a subject.
    pub(crate) fn candidates(&self) -> Vec<ObjectKey> {
        match &self.kind.own_namespace {
            Some(own) => vec![ObjectKey::new(&self.kind.resource, None, own)],
            None => self.subjects.feed.watch.keys(),
        }
    }
}
