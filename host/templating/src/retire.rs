//! Cleans up after a template that no longer exists.
//!
//! Templates have no finalizer, so neither a namespace's deletion nor an uninstall can hang on the controller. The
//! inventory outlives its template, and that is how a deletion during downtime is found.

use std::sync::Arc;

use futures::{StreamExt, stream};
use tokio::time::{Instant, sleep_until};
use witgate_api::model::{Id, Template};
use witgate_reconcile::{Endpoint, Holder, Inventory, Pass, Problem, Reason, abandon, prune};

use crate::{
    context::Context,
    definition::{Definition, resource_of, to_model},
    revision::{Head, live_definition_uid},
};

const AT_ONCE: usize = 32;

/// `last` is the template as it was last seen, unless it vanished while no controller ran. Its absence was first
/// seen at `since`.
pub(crate) async fn retire(
    context: &Context,
    inventory: &Inventory,
    id: &Id,
    last: Option<&Definition>,
    since: Instant,
) -> Result<(), Problem> {
    let mut template = template_to_prune_by(context, inventory, id, last).await?;
    // A renamed template is a new one that wants the same objects.
    if template.is_some() && context.activity.delay(id, since, since).is_some() {
        while let Some(due) = context.activity.delay(id, since, since) {
            sleep_until(due).await;
        }
        template = template_to_prune_by(context, inventory, id, last).await?;
    }
    let owner: Arc<str> = inventory.owner().into();
    let holder = |subject| Holder { owner: owner.clone(), subject: Arc::new(subject) };
    let holders: Vec<_> = inventory.subjects().into_iter().map(holder).collect();
    let outcome = match template {
        Some(template) => delete(context, inventory, &template, holders).await,
        None => {
            abandon(&context.reconciler, inventory);
            Ok(())
        }
    };
    inventory.flush().await?;
    outcome?;
    inventory.store_head(String::new()).await
}

/// Nothing, if the objects are to be left as they are.
async fn template_to_prune_by(
    context: &Context,
    inventory: &Inventory,
    id: &Id,
    last: Option<&Definition>,
) -> Result<Option<Template>, Problem> {
    let head = Head::of(inventory);
    let outlive = last.map_or(head.outlive, Definition::outlived_by_objects);
    let Some(latest) = head.latest.filter(|_| !outlive && inventory.objects() > 0) else { return Ok(None) };
    if let Some(namespace) = &id.namespace
        && context.is_ending(namespace).await
    {
        return Ok(None);
    }
    let endpoint =
        Endpoint::new(context.setup.services.cluster.client(), &resource_of(id), id.namespace.as_deref(), &id.name);
    match endpoint.get().await {
        Ok(None) => {}
        Ok(Some(_)) => return Err(Problem::new(Reason::Unavailable, "the template exists again")),
        Err(error) => return Err(Problem::new(Reason::Unavailable, witgate_cluster::explain(&error))),
    }
    // This comes second: a CRD is marked for deletion before its objects go.
    if live_definition_uid(&context.setup, id).await? != Some(head.definition_uid) {
        return Ok(None);
    }
    let Ok(mut template) = to_model(id, &latest.spec, &context.setup.configs) else { return Ok(None) };
    // An opt-in that was withdrawn at the last moment counts as withdrawn.
    if let Some(newer) = last.and_then(|last| to_model(id, last.spec().ok()?, &context.setup.configs).ok()) {
        template.upkeep = newer.upkeep;
    }
    Ok(Some(template))
}

async fn delete(
    context: &Context,
    inventory: &Inventory,
    template: &Template,
    holders: Vec<Holder>,
) -> Result<(), Problem> {
    let (reconciler, writer, upkeep) =
        (&context.reconciler, &context.writer(&template.principal()).await?, &template.upkeep);
    let one = |holder: Holder| async move {
        context.set_depth(&holder, 0);
        prune(Pass { reconciler, inventory, holder: &holder, writer, upkeep }, &[]).await.problems.into_iter().next()
    };
    let problems: Vec<_> = stream::iter(holders).map(one).buffer_unordered(AT_ONCE).collect().await;
    problems.into_iter().flatten().next().map_or(Ok(()), Err)
}
