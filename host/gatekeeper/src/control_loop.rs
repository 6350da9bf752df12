//! The one loop over all of Gatekeeper's objects. Each round looks at everything, and works only on what has changed.

mod object;
mod status;

use std::{collections::BTreeMap, sync::Arc, time::Duration};

use object::TrackedObject;
use tokio::time::sleep;
use witgate_api::model::{Exclusions, Id, Language, Settings};
use witgate_cluster::service_account_user;
use witgate_controller::{
    admission::Reporters,
    format::{FormatPolicies, FormatPolicy, Mode},
};
use witgate_evaluate::{Gap, PolicySet, SyncedKind};
use witgate_semantics::objects::text;

use crate::{
    Controller, NAME, View,
    definitions::CrdKeepers,
    id_of,
    kinds::{Group, TEMPLATE},
    loader::{LoadedObject, Loader},
    metrics::{Gauges, status},
    sync::Syncer,
    translate::IGNORE_LABEL,
    watches::ObjectWatches,
};

/// Changes within this time make one round.
const BATCH: Duration = Duration::from_millis(20);
const RETRY: Duration = Duration::from_secs(1);
const ACTIONS: [&str; 5] = ["deny", "dryrun", "warn", "scoped", "unrecognized"];
const COUNTED: [(Group, &str); 4] = [
    (Group::Templates, "gatekeeper_constraint_templates"),
    (Group::Mutations, "gatekeeper_mutators"),
    (Group::Expansion, "gatekeeper_expansion_templates"),
    (Group::ExternalData, "gatekeeper_providers"),
];

struct ControlLoop<'a> {
    controller: &'a Arc<Controller>,
    watches: ObjectWatches,
    syncer: Syncer,
    reporters: Reporters,
    /// Only while this replica may write.
    keepers: Option<CrdKeepers>,
    objects: BTreeMap<(Group, Id), TrackedObject>,
    mode: Mode,
    declared: Vec<SyncedKind>,
}

pub(crate) async fn run(controller: &Arc<Controller>) {
    let mut leader = controller.services.leader.clone();
    let mut coverage = controller.services.coverage.clone();
    let mut control_loop = ControlLoop {
        controller,
        syncer: Syncer::default(),
        watches: ObjectWatches::new(controller),
        reporters: Reporters::new(controller.services.cluster.account().client(), leader.clone()),
        keepers: None,
        objects: BTreeMap::new(),
        mode: Mode::Off,
        declared: Vec::new(),
    };
    loop {
        if let Err(awaited) = control_loop.round().await {
            controller.services.format_policies.send_modify(|all| all.entry(NAME).or_default().awaited = Some(awaited));
        }
        tokio::select! {
            () = controller.wake.notified() => {}
            Ok(()) = leader.changed() => {}
            Ok(()) = coverage.changed() => {}
            () = sleep(RETRY), if control_loop.objects.values().any(TrackedObject::may_recover) => {}
        }
        sleep(BATCH).await;
    }
}

impl ControlLoop<'_> {
    /// An error says what the first policies wait for. After those, a round goes on with what it has.
    async fn round(&mut self) -> Result<(), String> {
        let is_first = self.controller.services.format_policies.borrow()[NAME].awaited.is_some();
        let listed = self.watches.refresh();
        if is_first {
            listed?;
        }
        self.choose_mode();
        self.load().await;
        let settings = self.settings();
        let declared = self.syncer.sync(&settings, self.controller);
        if is_first && let Some((unlisted, _)) = self.syncer.states.iter().find(|(_, state)| state.is_none()) {
            return Err(format!("the {} objects for data.inventory", unlisted.kind));
        }
        self.publish(settings.exclusions, declared);
        *self.controller.metrics.gauges.of_objects.lock() = self.gauges();
        self.write();
        Ok(())
    }

    fn choose_mode(&mut self) {
        let Controller { services, options, .. } = &**self.controller;
        let (mode, warning) = self.watches.installation().mode(options.mode);
        if mode == self.mode {
            return;
        }
        if (mode == Mode::Observe) != (self.mode == Mode::Observe) {
            // Their actions change, so no revision may stay.
            self.objects.clear();
        }
        self.mode = mode;
        match warning {
            Some(note) => services.events.warn_of_installation(&services.namespace, "GatekeeperFound", note),
            None => tracing::info!(mode = mode.name(), "serving Gatekeeper's kinds"),
        }
    }

    async fn load(&mut self) {
        let controller = &self.controller;
        let loader = Loader {
            evaluator: &controller.services.evaluator,
            options: &controller.options,
            is_enforcing: self.mode >= Mode::Enforce,
            client_certificate: Some(&controller.services.client_certificate),
        };
        let mut stored = Vec::new();
        for kind in self.watches.kinds.values() {
            let objects =
                kind.objects.iter().flatten().filter(|object| object["metadata"]["deletionTimestamp"].is_null());
            stored.extend(objects.filter_map(|object| Some((kind.group?, kind.served.clone(), object.clone()))));
        }
        stored.sort_by_key(|(group, ..)| *group);
        let mut before = std::mem::take(&mut self.objects);
        for (group, served, object) in stored {
            let key = (group, id_of(&object));
            let template = match group {
                Group::Constraints => match self.objects.get(&template_key(&key.1.kind)) {
                    Some(template) => template.template().cloned(),
                    // It is about to be deleted along with its template.
                    None => continue,
                },
                _ => None,
            };
            let old = before.remove(&key).filter(|old| old.object["metadata"]["uid"] == object["metadata"]["uid"]);
            let mut tracked = old.unwrap_or_else(|| TrackedObject::new(group, served.clone()));
            tracked.served = served;
            tracked.update(object, template, loader, &self.controller.metrics).await;
            self.objects.insert(key, tracked);
        }
    }

    /// The settings of all Configs and SyncSets together.
    fn settings(&self) -> Settings {
        let Controller { services, options, .. } = &**self.controller;
        let mut all = Settings::default();
        for tracked in self.objects.values() {
            if let Some(LoadedObject::Settings(settings)) = tracked.loaded()
                && options.misplaced_config(&tracked.object, &services.namespace).is_none()
            {
                all.add(settings);
            }
        }
        // Neither controller may be kept from writing the CRDs that the Constraints need.
        if self.mode != Mode::Own {
            all.exclusions.users.push(service_account_user(&options.namespace, "gatekeeper-admin"));
        }
        all.exclusions.users.push(service_account_user(&services.namespace, "witgate"));
        all.exclusions.label = Some(IGNORE_LABEL);
        all
    }

    fn publish(&mut self, exclusions: Exclusions, declared: Vec<SyncedKind>) {
        let Controller { services, view, providers, .. } = &**self.controller;
        let provider = |((_, id), tracked): (&(Group, Id), &TrackedObject)| match tracked.loaded()? {
            LoadedObject::Provider(provider) => Some((id.name.clone(), provider.clone())),
            _ => None,
        };
        *providers.write() = self.objects.iter().filter_map(provider).collect();

        let mut policies = Vec::new();
        for tracked in self.objects.values_mut() {
            // A policy that is new, or newly reads a kind, waits for that kind's objects.
            let gap = tracked.candidate().and_then(|policy| services.evaluator.synced_data().gap(policy));
            if gap != Some(Gap::Listing) {
                tracked.published = tracked.candidate().cloned();
            }
            if let Some(policy) = tracked.published.clone() {
                let api_version = tracked.served.resource.api_version.clone();
                let uid = Some(text(&tracked.object, "/metadata/uid").to_owned());
                policies.push(FormatPolicy { policy, api_version, uid });
            }
        }
        let constraints = self.objects.iter().filter(|((group, _), _)| *group == Group::Constraints);
        let constraints = constraints.map(|((_, id), tracked)| (id.clone(), tracked.object.clone())).collect();
        let new = View { mode: self.mode, constraints };
        view.send_if_modified(|old| {
            let is_same = old.constraints.values().map(Arc::as_ptr).eq(new.constraints.values().map(Arc::as_ptr));
            std::mem::replace(old, Arc::new(new)).mode != self.mode || !is_same
        });

        // The status of witgate's own policies follows the inventory's kinds too.
        let is_redeclared = std::mem::replace(&mut self.declared, declared) != self.declared;
        services.format_policies.send_if_modified(|all| {
            let old = all.entry(NAME).or_default();
            let addresses =
                |all: &[FormatPolicy]| all.iter().map(|listed| Arc::as_ptr(&listed.policy)).collect::<Vec<_>>();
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
            for tracked in self.objects.values_mut() {
                tracked.reported = None;
            }
            return;
        }
        let start = || CrdKeepers::new(self.controller.services.cluster.account());
        let crds = self.objects.iter().filter_map(|((_, id), tracked)| Some((&*id.name, tracked.crd()?)));
        self.keepers.get_or_insert_with(start).keep(crds.collect(), self.controller);
        self.report();
    }

    /// Every series is there even at zero, since alerts compare with it.
    fn gauges(&self) -> Gauges {
        let mut gauges = Gauges::default();
        for is_active in [true, false] {
            for (_, name) in COUNTED {
                gauges.add(name, &[status(is_active)], 0);
            }
            for action in ACTIONS {
                gauges.add("gatekeeper_constraints", &[("enforcement_action", action), status(is_active)], 0);
            }
        }
        for tracked in self.objects.values() {
            let status = status(tracked.revisions.failure().is_none());
            if let Some((_, name)) = COUNTED.iter().find(|(group, _)| *group == tracked.group) {
                gauges.add(name, &[status], 1);
            } else if tracked.group == Group::Constraints {
                let action = match text(&tracked.object, "/spec/enforcementAction") {
                    "" => "deny",
                    known if ACTIONS.contains(&known) => known,
                    _ => "unrecognized",
                };
                gauges.add("gatekeeper_constraints", &[("enforcement_action", action), status], 1);
            }
        }
        let templates = self.objects.values().filter_map(|tracked| tracked.template());
        let with_cel = templates.filter(|template| template.model.program.language == Language::Cel).count();
        let mutators = self.objects.values().filter(|tracked| tracked.group == Group::Mutations);
        let mutators = mutators.filter_map(|tracked| tracked.published.clone());
        let conflicting = PolicySet::new(mutators, Vec::new(), Default::default()).conflicts().len();
        let watched = self.syncer.states.values().filter(|state| **state == Some(Ok(()))).count();
        gauges.add("gatekeeper_constraint_templates_with_cel", &[], with_cel);
        gauges.add("gatekeeper_mutator_conflicting_count", &[], conflicting);
        gauges.add("gatekeeper_watch_manager_intended_watch_gvk", &[], self.syncer.states.len());
        gauges.add("gatekeeper_watch_manager_watched_gvk", &[], watched);
        for mode in [Mode::Observe, Mode::Enforce, Mode::Own] {
            gauges.add("witgate_gatekeeper_mode", &[("mode", mode.name())], usize::from(mode == self.mode));
        }
        gauges
    }
}

fn template_key(kind: &str) -> (Group, Id) {
    (Group::Templates, Id { kind: TEMPLATE.row.name.to_owned(), namespace: None, name: kind.to_lowercase() })
}
