//! One render: follows what it looks up, and keeps what it read from Secrets out of messages.

use std::sync::Arc;

use parking_lot::Mutex;
use serde_json::Value;
use witgate_api::model::{Owner, Principal, Upkeep};
use witgate_cluster::Target;
use witgate_evaluate::{Evaluator, Failure, LoadedTemplate, Lookup, RenderError, Rendered, World, WorldError};
use witgate_reconcile::{Desired, Digester, Grant, Problem, Reason, prepare};

use crate::{
    services::Answer,
    templating::{
        context::Context,
        discreet::Discreet,
        feeds::Subscription,
        mailbox::{Mailbox, Subject, Why},
    },
};

const WITHHELD: &str = "the details are withheld, since the render read a Secret; `witgate render` shows them on files";

/// Why a subject has no new output.
pub(crate) struct Unrendered {
    pub(crate) problem: Problem,
    /// Whether it may pass though none of the watched inputs changes.
    pub(crate) may_pass: bool,
}

impl Unrendered {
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
) -> Result<Vec<Desired>, Unrendered> {
    let world = Discreet::new(world, subject);
    let Rendered { objects, files, .. } = evaluator.render(template, subject, &world).await;
    let public = world.public_text(template.template(), subject);
    let read_secret = public.is_some();
    let objects = objects.map_err(|error| explain(&error, read_secret))?;
    prepare(objects.into_iter().zip(files), upkeep, digester, public.as_deref()).map_err(|problem| {
        let message = if read_secret { format!("the output is malformed; {WITHHELD}") } else { problem.message };
        Unrendered::new(Reason::RenderFailed, message, false)
    })
}

fn explain(error: &RenderError, read_secret: bool) -> Unrendered {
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
    Unrendered::new(reason, message, may_pass)
}

/// The cluster, where each lookup is watched before it is read, so that no change can fall between the two.
pub(crate) struct Following<'a> {
    context: &'a Arc<Context>,
    mailbox: &'a Arc<Mailbox>,
    subject: &'a Subject,
    followed: Mutex<Followed>,
}

#[derive(Default)]
pub(crate) struct Followed {
    pub(crate) subscriptions: Vec<Subscription>,
    /// Why changes to some lookups cannot be seen.
    pub(crate) problems: Vec<Problem>,
    /// Whether it looked up anything outside the subject's namespace.
    pub(crate) has_read_elsewhere: bool,
}

impl<'a> Following<'a> {
    pub(crate) fn new(context: &'a Arc<Context>, mailbox: &'a Arc<Mailbox>, subject: &'a Subject) -> Self {
        Self { context, mailbox, subject, followed: Mutex::default() }
    }

    pub(crate) fn finish(self) -> Followed {
        self.followed.into_inner()
    }

    /// Where the account or the kind is missing, the lookup itself fails and says so.
    async fn follow(&self, as_whom: &Principal, lookup: &Lookup) -> Option<()> {
        let account = self.context.services.world.account_for(as_whom).await.ok()?;
        let home = if let Owner::Tenant(namespace) = &as_whom.owner { Some(namespace.as_str()) } else { None };
        let resource = self.context.services.cluster.resolve(&lookup.api_version, &lookup.kind).await.ok()?;
        let target = |namespace, name| Target { name, metadata_only: true, ..Target::new(&resource.api, namespace) };
        // One watch of the kind serves every subject. An account with narrower rights gets a narrower watch.
        let wide = target(home, None);
        let mut targets = vec![wide, target(lookup.namespace.as_deref(), None)];
        targets.push(target(lookup.namespace.as_deref(), lookup.name.clone()));
        targets.dedup();
        let mut refusal = None;
        for target in targets {
            let feed = self.context.feeds.open(&account, target);
            refusal = feed.watch.synced().await.err().map(Problem::from);
            if refusal.is_none() {
                let (context, mailbox, subject) = (self.context.clone(), self.mailbox.clone(), self.subject.clone());
                let subscription =
                    feed.subscribe(lookup.namespace.as_deref(), lookup.name.as_deref(), move |changed| {
                        let chain = changed.map(|key| context.chain_after(key)).unwrap_or_default();
                        mailbox.wake(subject.clone(), Why { render: true, chain });
                    });
                self.followed.lock().subscriptions.push(subscription);
            }
            if refusal.as_ref().is_none_or(|problem| problem.reason != Reason::Forbidden) {
                break;
            }
        }
        // The API server's words would name the object, and that name may have come from a Secret.
        let reason = refusal?.reason;
        let message = format!("cannot watch the {} that it looks up, so they are polled", resource.api.plural);
        self.followed
            .lock()
            .problems
            .push(Problem::new(reason, message).needing(Grant::new(&resource.api, Grant::READ)));
        Some(())
    }
}

impl World for Following<'_> {
    fn namespace<'a>(&'a self, name: &'a str) -> Answer<'a, Option<Arc<Value>>> {
        self.context.services.world.namespace(name)
    }

    fn is_namespaced<'a>(&'a self, api_version: &'a str, kind: &'a str) -> Answer<'a, bool> {
        self.context.services.world.is_namespaced(api_version, kind)
    }

    fn lookup<'a>(&'a self, as_whom: &'a Principal, lookup: &'a Lookup) -> Answer<'a, Vec<String>> {
        Box::pin(async move {
            let is_namespace = self.subject.is("", "Namespace");
            let home = if is_namespace { Some(&self.subject.name) } else { self.subject.namespace.as_ref() };
            self.followed.lock().has_read_elsewhere |= home.is_none() || lookup.namespace.as_ref() != home;
            self.follow(as_whom, lookup).await;
            self.context.services.world.lookup(as_whom, lookup).await
        })
    }
}
