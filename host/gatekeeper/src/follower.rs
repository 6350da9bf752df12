//! The one loop over all of Gatekeeper's objects. Each round looks at everything, and works only on what has changed.

mod census;
mod entry;
mod status;

use std::{collections::BTreeMap, sync::Arc, time::Duration};

use entry::Entry;
pub(crate) use entry::{status_of_witgate, stored_revision};
use tokio::time::sleep;
use witgate_api::model::{Exclusions, Id, ObjectType, Settings};
use witgate_cluster::service_account_user;
use witgate_controller::{
    admission::Reporters,
    format::{FormatPolicies, FormatPolicy},
};
use witgate_evaluate::{Gap, SyncedKind};

use crate::{
    Controller, IGNORE_LABEL, Mode, NAME, View,
    definitions::Keepers,
    id_of,
    kinds::{Role, TEMPLATE},
    mirror::Mirror,
    presence::{Presence, Webhooks},
    reading::{Meaning, Reader},
    sync::{self, Syncer},
    text,
};

/// Changes within this time make one round.
const BATCH: Duration = Duration::from_millis(20);
const RETRY: Duration = Duration::from_secs(1);

type Entries = BTreeMap<(Role, Id), Entry>;

struct Follower<'a> {
    controller: &'a Arc<Controller>,
    mirror: Mirror,
    webhooks: Webhooks,
    syncer: Syncer,
    reporters: Reporters,
    /// Only while this replica may write.
    keepers: Option<Keepers>,
    entries: Entries,
    mode: Mode,
    synced: BTreeMap<ObjectType, sync::State>,
    declared: Vec<SyncedKind>,
}

pub(crate) async fn run(controller: &Arc<Controller>) {
    let account = controller.services.cluster.account();
    let (mut leader, mut coverage) = (controller.services.leader.clone(), controller.services.coverage.clone());
    let mirror = Mirror::new(account.clone(), controller.options.namespace.clone(), controller.wake.clone());
    let mut follower = Follower {
        controller,
        webhooks: Webhooks::new(account, &controller.wake),
        syncer: Syncer::new(controller.clone(), mirror.kinds_changed.clone()),
        mirror,
        reporters: Reporters::new(account.client(), leader.clone()),
        keepers: None,
        entries: Entries::new(),
        mode: Mode::Off,
        synced: BTreeMap::new(),
        declared: Vec::new(),
    };
    loop {
        if let Err(awaited) = follower.round().await {
            controller.services.format_policies.send_modify(|all| all.entry(NAME).or_default().awaited = Some(awaited));
        }
        tokio::select! {
            () = controller.wake.notified() => {}
            Ok(()) = leader.changed() => {}
            Ok(()) = coverage.changed() => {}
            () = sleep(RETRY), if follower.entries.values().any(Entry::may_recover) => {}
        }
        sleep(BATCH).await;
    }
}

impl Follower<'_> {
    /// An error says what the first policies wait for. After those, a round goes on with what it has.
    async fn round(&mut self) -> Result<(), String> {
        let is_first = self.controller.services.format_policies.borrow()[NAME].awaited.is_some();
        let gate = |ready: Result<(), String>| if is_first { ready } else { Ok(()) };
        gate(self.mirror.refresh().and(self.webhooks.listed()))?;
        self.choose_mode();
        self.load().await;
        let settings = self.settings();
        let declared = self.sync(&settings);
        let listing = self.synced.iter().find(|(_, state)| state.is_none());
        gate(listing.map_or(Ok(()), |(own, _)| Err(format!("the {} objects for data.inventory", own.kind))))?;
        self.publish(settings.exclusions, declared);
        self.controller.metrics.replace_census(self.census());
        self.write();
        Ok(())
    }

    fn choose_mode(&mut self) {
        let controller = &self.controller;
        let presence = Presence { webhook: self.webhooks.of_gatekeeper(), pods: self.mirror.shows_gatekeepers_pods() };
        let (mode, restraint) = presence.mode(controller.options.mode);
        if mode == self.mode {
            return;
        }
        if (mode == Mode::Observe) != (self.mode == Mode::Observe) {
            // Their actions change, so no revision may stay.
            self.entries.clear();
        }
        self.mode = mode;
        let Some(note) = restraint else { return tracing::info!(mode = mode.name(), "serving Gatekeeper's kinds") };
        controller.services.events.warn_of_installation(&controller.services.namespace, "GatekeeperFound", note);
    }

    async fn load(&mut self) {
        let controller = &self.controller;
        let reader = Reader {
            evaluator: &controller.services.evaluator,
            options: &controller.options,
            enforcing: self.mode >= Mode::Enforce,
            identity: Some(&controller.services.client_certificate),
        };
        let mut stored = Vec::new();
        for kind in self.mirror.kinds.values() {
            let objects = kind.objects.iter().flatten().filter(|own| own["metadata"]["deletionTimestamp"].is_null());
            stored.extend(objects.filter_map(|object| Some((kind.role?, kind.served.clone(), object.clone()))));
        }
        stored.sort_by_key(|(role, ..)| *role);
        let mut before = std::mem::take(&mut self.entries);
        for (role, served, object) in stored {
            let key = (role, id_of(&object));
            let template = match role {
                Role::Constraint => match self.entries.get(&template_key(&key.1.kind)) {
                    Some(template) => template.template().cloned(),
                    // It is about to be deleted along with its template.
                    None => continue,
                },
                _ => None,
            };
            let old = before.remove(&key).filter(|old| old.object["metadata"]["uid"] == object["metadata"]["uid"]);
            let mut entry = old.unwrap_or_else(|| Entry::new(role, served.clone()));
            entry.served = served;
            entry.update(object, template, reader, &self.controller.metrics).await;
            self.entries.insert(key, entry);
        }
    }

    /// Those of all Configs and SyncSets together.
    fn settings(&self) -> Settings {
        let controller = &self.controller;
        let mut all = Settings::default();
        for entry in self.entries.values().filter(|entry| entry.misplacement(controller).is_none()) {
            let Some(Meaning::Settings(own)) = entry.meaning() else { continue };
            all.add(own);
        }
        // Neither controller may be kept from writing the CRDs that the Constraints need.
        let gatekeeper =
            (self.mode != Mode::Own).then(|| service_account_user(&controller.options.namespace, "gatekeeper-admin"));
        all.exclusions.users =
            gatekeeper.into_iter().chain([service_account_user(&controller.services.namespace, "witgate")]).collect();
        all.exclusions.label = Some(IGNORE_LABEL);
        all
    }

    fn sync(&mut self, settings: &Settings) -> Vec<SyncedKind> {
        self.syncer.configure(settings.synced.iter().collect(), &settings.unsynced_namespaces);
        self.synced = self.syncer.states();
        let declared = sync::declaration(&self.synced);
        self.controller.services.evaluator.synced_data().declare(declared.clone());
        declared
    }

    fn publish(&mut self, exclusions: Exclusions, declared: Vec<SyncedKind>) {
        let Controller { services, view, providers, .. } = &**self.controller;
        let provider = |((_, id), entry): (&(Role, Id), &Entry)| match entry.meaning()? {
            Meaning::Provider(provider) => Some((id.name.clone(), provider.clone())),
            _ => None,
        };
        *providers.write() = self.entries.iter().filter_map(provider).collect();

        let mut policies = Vec::new();
        for entry in self.entries.values_mut() {
            // A policy that is new, or newly reads a kind, waits for that kind's objects.
            let candidate = entry.candidate().cloned();
            if candidate
                .as_ref()
                .is_none_or(|policy| services.evaluator.synced_data().gap(policy) != Some(Gap::Listing))
            {
                entry.serving = candidate;
            }
            policies.extend(entry.serving.clone().map(|policy| FormatPolicy {
                policy,
                api_version: entry.served.resource.api_version.clone(),
                uid: Some(text(&entry.object, "/metadata/uid").to_owned()),
            }));
        }
        let constraints = self.entries.iter().filter(|((role, _), _)| *role == Role::Constraint);
        let constraints = constraints.map(|((_, id), entry)| (id.clone(), entry.object.clone())).collect();
        let new = Arc::new(View { mode: self.mode, constraints });
        view.send_if_modified(|old| !is_same_view(&std::mem::replace(old, new.clone()), &new));

        // The status of witgate's own policies follows the inventory's kinds too.
        let is_redeclared = std::mem::replace(&mut self.declared, declared) != self.declared;
        services.format_policies.send_if_modified(|all| {
            let old = all.entry(NAME).or_default();
            let addresses = |all: &[FormatPolicy]| all.iter().map(|own| Arc::as_ptr(&own.policy)).collect::<Vec<_>>();
            let is_same = old.awaited.is_none()
                && old.exclusions == exclusions
                && addresses(&old.policies) == addresses(&policies);
            *old = FormatPolicies { awaited: None, policies, exclusions };
            is_redeclared || !is_same
        });
    }

    fn write(&mut self) {
        if self.mode != Mode::Own || !*self.controller.services.leader.borrow() {
            self.keepers = None;
            return self.entries.values_mut().for_each(|entry| entry.reported = None);
        }
        let start = || Keepers::new(self.controller.services.cluster.account().clone(), self.controller.wake.clone());
        let wanted = self
            .entries
            .iter()
            .filter_map(|((_, id), entry)| Some((&*id.name, entry.revisions.loaded()?.crd.as_ref()?)));
        self.keepers.get_or_insert_with(start).keep(wanted.collect());
        self.report();
    }
}

fn template_key(kind: &str) -> (Role, Id) {
    (Role::Template, Id { kind: TEMPLATE.row.name.to_owned(), namespace: None, name: kind.to_lowercase() })
}

fn is_same_view(a: &Arc<View>, b: &Arc<View>) -> bool {
    a.mode == b.mode && a.constraints.values().map(Arc::as_ptr).eq(b.constraints.values().map(Arc::as_ptr))
}
