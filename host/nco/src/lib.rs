//! Takes over from namespace-configuration-operator.
//!
//! Its kinds are templates like any other: `witgate_compat` translates them, and `witgate_templating` serves them. This
//! crate only decides whether it may. [`run`] looks for the operator's installation and installs the CRDs, and
//! [`check`] says what taking over would change.
//!
//! - Where the operator is found, nothing of its kinds is written until the mode is [`Mode::Own`].
//! - The signs of it are cluster-scoped, so no tenant can forge them to stop the repairs.
//! - No CRD is ever deleted, and someone else's is never changed.

mod migrate;
mod options;
mod presence;

use std::sync::Arc;

pub use migrate::check;
pub use options::Options;
use presence::Signs;
use tokio::sync::{Notify, watch};
use witgate_cluster::Mode;
use witgate_compat::nco::{KINDS, Kind};
use witgate_reconcile::{Keeper, definitions};
use witgate_services::Services;

const OPERATOR: &str = "namespace-configuration-operator";

pub struct Setup {
    pub services: Services,
    pub options: Options,
    /// Tells `witgate_templating` whether the kinds exist and are witgate's to serve.
    pub owned: watch::Sender<bool>,
    /// The mode that the lease holder has settled on, from which the guard's rules follow.
    pub mode: watch::Sender<Option<Mode>>,
}

/// Works whenever this replica holds the lease. It ends when the lease's sender does.
pub async fn run(setup: Setup) {
    let mut leader = setup.services.leader.clone();
    while leader.wait_for(|leads| *leads).await.is_ok() {
        tokio::select! {
            () = lead(&setup), if setup.options.mode != Some(Mode::Off) => {}
            _ = leader.wait_for(|leads| !leads) => {}
        }
        setup.owned.send_replace(false);
        setup.mode.send_replace(None);
    }
}

async fn lead(setup: &Setup) {
    let (account, wake) = (setup.services.cluster.account(), Arc::new(Notify::new()));
    let signs = Signs::watch(account, &wake);
    let (mut current, mut keepers) = (None, Vec::<Keeper>::new());
    loop {
        wake.notified().await;
        // While a watch fails, the last decision stands.
        let Some(presence) = signs.read() else { continue };
        let (mode, restraint) = presence.mode(setup.options.mode);
        if current.replace(mode) != Some(mode) {
            keepers.clear();
            setup.mode.send_replace(Some(mode));
            let offer = |kind: &Kind| definitions::offer(account, kind.definition_name(), kind.definition());
            keepers.extend(KINDS.iter().filter(|_| mode == Mode::Own).map(offer));
            match restraint {
                Some(note) => setup.services.events.warn_of_installation(&setup.services.namespace, "NcoFound", note),
                None => tracing::info!(mode = mode.name(), "serving {OPERATOR}'s kinds"),
            }
        }
        let owned = mode == Mode::Own && presence.is_served;
        setup.owned.send_if_modified(|known| std::mem::replace(known, owned) != owned);
    }
}
