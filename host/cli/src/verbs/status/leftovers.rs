//! Leftovers: the objects that witgate keeps, because it cannot be sure that they should be deleted.

use k8s_openapi::api::core::v1::Event;
use kube::Client;
use witgate_api::model::Id;
use witgate_cluster::Cluster;
use witgate_controller::templating::LEFT_OVER;
use witgate_reconcile::{Inventory, Leftover, ObjectKey, leftovers};

use super::{Item, Trouble, explained, witgate_namespace};
use crate::formats::FormatOptions;

/// After an uninstall no webhook names witgate's namespace, and the inventories are still there.
pub(super) async fn inventories(client: &Client) -> anyhow::Result<Vec<Inventory>> {
    let namespace = witgate_namespace(client).await.map_err(explained)?;
    Ok(Inventory::load(client, namespace.as_deref().unwrap_or("witgate-system")).await?)
}

pub(super) async fn from_inventories(
    cluster: &Cluster,
    inventories: &[Inventory],
    namespace: Option<&str>,
    is_deleted: impl Fn(&Id) -> bool,
) -> Vec<Item> {
    let kinds = FormatOptions::default().template_kinds();
    let found =
        leftovers(cluster, inventories, namespace, |owner| kinds.id_of(owner).is_some_and(|id| is_deleted(&id))).await;
    let item = |Leftover { owner, object: ObjectKey { kind, namespace, name, .. }, message, command }| {
        let id = Id { kind, namespace, name };
        let message = format!("from {owner}: {message}");
        Item { command, ..Item::new(Trouble::LeftOver, id, LEFT_OVER.to_owned(), message) }
    };
    found.into_iter().map(item).collect()
}

/// For a tenant, who may not read inventories.
pub(super) fn from_events(events: &[Event]) -> Vec<Item> {
    let item = |event: &Event| {
        let about = event.involved_object.clone();
        let id = Id { kind: about.kind?, namespace: about.namespace, name: about.name? };
        Some(Item::new(Trouble::LeftOver, id, LEFT_OVER.to_owned(), event.message.clone()?))
    };
    events.iter().filter(|event| event.reason.as_deref() == Some(LEFT_OVER)).filter_map(item).collect()
}
