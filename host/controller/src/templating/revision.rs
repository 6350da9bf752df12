//! Puts a revision of a template in force.

use std::sync::Arc;

use kube::api::ApiResource;
use serde_json::Value;
use tokio::sync::Semaphore;
use witgate_api::{model::Template, resources::ActiveTemplate};
use witgate_cluster::Target;
use witgate_evaluate::{LoadError, LoadedTemplate};
use witgate_modules::ModuleError;
use witgate_reconcile::{ObjectKey, Problem, Reason, Writer, definitions::Defined};

use super::{
    changes::{ChangeQueue, Trigger},
    context::Context,
    output::Budget,
    pruning::MetadataReader,
    watches::{SharedWatch, Subscription},
};

/// Renders at once for one template. A tenant's templates together stay within the evaluator's queue.
const CLUSTER_RENDERS: usize = 8;
const TENANT_RENDERS: usize = 2;

pub(crate) type Revision = crate::revision::Revision<Value>;

#[derive(Clone)]
pub(crate) struct Loaded {
    pub(crate) revision: Revision,
    pub(crate) template: Arc<LoadedTemplate>,
}

impl Loaded {
    pub(crate) fn status(&self) -> ActiveTemplate {
        let Revision { generation, module, .. } = &self.revision;
        ActiveTemplate {
            digest: self.template.digest().to_owned(),
            generation: *generation,
            library: self.template.template().source.library().map(str::to_owned),
            module: module.clone(),
        }
    }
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
    pub(crate) tenant_namespace: Option<String>,
}

impl SubjectKind {
    pub(crate) async fn of(cluster: &witgate_cluster::Cluster, template: &Template) -> Result<Self, Problem> {
        let found = cluster.resolve(template.for_each.api_version(), template.for_each.kind()).await;
        let found = found.map_err(|error| Problem::from(error).about(template.upkeep.names.subjects))?;
        let mut kind = Self { resource: found.api, namespace: None, tenant_namespace: None };
        match &template.id.namespace {
            None => {}
            Some(home) if found.namespaced => kind.namespace = Some(home.clone()),
            Some(home) if kind.is_namespace() => kind.tenant_namespace = Some(home.clone()),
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
            && self.tenant_namespace.as_ref().is_none_or(|name| *name == key.name)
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
    pub(crate) metadata_reader: MetadataReader,
}

impl Active {
    /// Succeeds once the subjects have been listed.
    pub(crate) async fn start(
        context: &Arc<Context>,
        changes: &Arc<ChangeQueue>,
        loaded: Loaded,
    ) -> Result<Self, Problem> {
        let (cluster, template) = (&context.services.cluster, loaded.template.template());
        let budget = context.budget(&template.id.owner());
        let writer = context.writer(template).await?;
        let kind = SubjectKind::of(cluster, template).await?;
        let defined = Defined::read(cluster.client(), &kind.resource).await?;
        let target = Target::new(&kind.resource, kind.namespace.as_deref());
        let account = if kind.is_namespace() { cluster.account() } else { &writer.account };
        let shared = SharedWatch::open(&context.watches, account, target);
        if let Err(problem) = shared.watch.synced().await.map_err(Problem::from) {
            if problem.reason == Reason::MissingKind {
                cluster.forget(&kind.resource.api_version);
            }
            return Err(problem.about(template.upkeep.names.subjects));
        }
        let (context, changes) = (context.clone(), changes.clone());
        let subjects = shared.subscribe(kind.tenant_namespace.as_deref(), move |changed| match changed {
            Some(key) => {
                let chain = context.causes.after(context.reconciler.claims.holder(key));
                changes.wake(Arc::new(key.clone()), Trigger { lookup_changed: None, chain });
            }
            None => changes.reload(),
        });
        let renders = Semaphore::new(if writer.namespace.is_some() { TENANT_RENDERS } else { CLUSTER_RENDERS });
        let metadata_reader = MetadataReader::default();
        Ok(Self { loaded, kind, defined, subjects, writer, budget, renders, metadata_reader })
    }

    pub(crate) fn template(&self) -> &Template {
        self.loaded.template.template()
    }

    /// Every object that may be a subject.
    pub(crate) fn candidates(&self) -> Vec<ObjectKey> {
        match &self.kind.tenant_namespace {
            Some(name) => vec![ObjectKey::new(&self.kind.resource, None, name)],
            None => self.subjects.watch().keys(),
        }
    }
}
