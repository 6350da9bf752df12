//! The warm instances of the language engines.
//!
//! An instance serves one owner. It loads each program when it first runs it, and is dropped after a trap, a breach,
//! or growth past the memory mark.

mod answers;

use std::{
    collections::{HashMap, VecDeque},
    sync::{Arc, OnceLock, Weak},
    time::{Instant, SystemTime},
};

use answers::KeptAnswers;
use itertools::Itertools;
use parking_lot::Mutex;
use witgate_api::model::{Language, Owner};
use witgate_limits::{Breach, Limit};
use witgate_sandbox::{
    Analysis, Call, CallError, Change, Diagnostic, Engine, EngineImage, EngineInstance, Program, Sandbox, Source, Step,
};

use crate::{
    Answer, Failure, Gap, SyncedData,
    guest::{CheckedSource, Guest, Token},
    input::{ChangeLog, Input},
    run::CallEngine,
    synced::Cursor,
};

/// What tenants' idle instances may have grown by between them, as a multiple of the `memory` limit.
const IDLE_MEMORY: usize = 2;

pub(crate) struct Engines {
    sandbox: Sandbox,
    /// Each is loaded on first use.
    images: Vec<(&'static EngineImage, OnceLock<Result<Engine, String>>)>,
    /// Least recently used first.
    idle: Mutex<VecDeque<WarmInstance>>,
    pub(crate) synced: SyncedData,
}

struct WarmInstance {
    owner: Owner,
    /// Whether it runs the owner's slow programs, which often cost the instance.
    is_for_slow: bool,
    language: Language,
    instance: EngineInstance,
    /// By the address of the guest's token, which the `Weak` keeps from being reused.
    programs: HashMap<usize, (u32, Weak<()>)>,
    programs_after_sweep: usize,
    /// None in the instances of programs that do not read the inventory.
    cursor: Option<Cursor>,
    input: Option<Input>,
    /// Whether a program has asked for lookups in this session. Only then does `input` outlast it, for the next round.
    awaits_answers: bool,
    answers: KeptAnswers,
    /// What evaluations have added to its memory. Kept answers do not count.
    growth: usize,
    /// Its memory before it was given anything.
    initial_memory: usize,
}

/// One owner's use of the engines during a turn. It keeps its instances until it ends, so they parse an input once.
pub(crate) struct Session<'a> {
    engines: &'a Engines,
    owner: &'a Owner,
    deadline: Instant,
    is_for_slow: bool,
    held: Vec<WarmInstance>,
}

impl Engines {
    pub(crate) fn new(sandbox: Sandbox, images: &'static [EngineImage]) -> Self {
        let images = images.iter().map(|image| (image, OnceLock::new())).collect();
        Self { sandbox, images, idle: Mutex::default(), synced: SyncedData::default() }
    }

    /// A session for slow programs leaves alone the instances that the owner's quick programs are loaded in.
    pub(crate) fn session<'a>(&'a self, owner: &'a Owner, deadline: Instant, is_for_slow: bool) -> Session<'a> {
        Session { engines: self, owner, deadline, is_for_slow, held: Vec::new() }
    }

    /// Drops `owner`'s idle instances, whose memory holds its sources and what is left of its requests.
    pub(crate) fn forget(&self, owner: &Owner) {
        self.idle.lock().retain(|warm| warm.owner != *owner);
    }

    fn engine(&self, language: Language) -> Result<&Engine, Failure> {
        let name = language.engine();
        let found = self.images.iter().find(|(image, _)| image.name == name);
        let (image, loaded) = found.ok_or_else(|| Failure::NotLoaded(format!("this build has no {name} engine")))?;
        self.load(image, loaded).as_ref().map_err(|cause| Failure::NotLoaded(format!("the {name} engine: {cause}")))
    }

    fn load<'a>(
        &self,
        image: &EngineImage,
        loaded: &'a OnceLock<Result<Engine, String>>,
    ) -> &'a Result<Engine, String> {
        loaded.get_or_init(|| self.sandbox.engine(image).map_err(|error| error.to_string()))
    }

    /// The machine code of all engines suits this machine if that of one does, so the others can wait for their use.
    pub(crate) fn compile(&self) {
        for (image, loaded) in &self.images {
            if self.load(image, loaded).as_ref().is_ok_and(Engine::is_precompiled) {
                return;
            }
        }
    }

    fn give_back(&self, mut warm: WarmInstance) {
        if !std::mem::take(&mut warm.awaits_answers) {
            warm.input = None;
        }
        let mut idle = self.idle.lock();
        idle.push_back(warm);
        let mut of_tenants = (0..idle.len()).filter(|position| idle[*position].owner != Owner::Cluster);
        let oldest = of_tenants.next().filter(|_| of_tenants.count() >= self.sandbox.limits().warm_engines);
        let mut evicted = Vec::from_iter(oldest.and_then(|position| idle.remove(position)));
        let room = IDLE_MEMORY * self.sandbox.limits().memory.0;
        while let Some(position) = largest_beyond(room, idle.iter().map(WarmInstance::taken_by_tenant)) {
            evicted.extend(idle.remove(position));
        }
        // Unmapping its memory need not hold up others.
        drop(idle);
        drop(evicted);
    }
}

/// The position of the largest size, if all add up to more than `room`. So whoever holds the most pays.
fn largest_beyond(room: usize, sizes: impl Iterator<Item = usize> + Clone) -> Option<usize> {
    if sizes.clone().sum::<usize>() > room { sizes.position_max() } else { None }
}

impl Session<'_> {
    /// Until when the calls that follow may wait for an instance to catch up with the inventory.
    pub(crate) fn set_deadline(&mut self, deadline: Instant) {
        self.deadline = deadline;
    }

    /// Has the engine compile `source`, which then stays loaded for the guest that takes `token`.
    pub(crate) fn check(
        &mut self,
        language: Language,
        source: &Source,
        parameters: &str,
        token: &Token,
    ) -> Result<Result<Analysis, Diagnostic>, Failure> {
        // Loading the engine may mean compiling it, which must end before the call's time starts.
        self.engines.engine(language)?;
        let mut call = self.maintenance_call();
        self.with_instance(language, false, |warm| match warm.load(&mut call, source, parameters, token)? {
            Ok(program) => warm.instance.analyze(&mut call, program.id).map(Ok),
            Err(refusal) => Ok(Err(refusal)),
        })
    }

    /// Runs `evaluate` with the guest's program loaded and `input` set.
    pub(crate) fn run<T>(
        &mut self,
        guest: &Guest,
        checked: &CheckedSource,
        input: &Input,
        answers: &[Answer],
        call: &mut Call,
        evaluate: CallEngine<T>,
    ) -> Result<Step<T>, Failure> {
        if let Some(gap @ Gap::Unreadable(_)) = self.engines.synced.gap_of(checked) {
            return Err(Failure::NotLoaded(gap.to_string()));
        }
        loop {
            let mut had_answers = false;
            let step = self.with_instance(checked.language, checked.reads_inventory(), |warm| {
                had_answers = warm.answers.is_used();
                let program = warm.program_of(guest, checked, call)?;
                warm.run(program, input, answers, call, evaluate)
            });
            match step {
                // The memory may have gone to other calls' answers. That instance is dropped, and a new one has none.
                Err(Failure::Breach(Breach { limit: Limit::Memory | Limit::ClusterEngineMemory, .. }))
                    if had_answers => {}
                step => return step,
            }
        }
    }

    fn with_instance<T>(
        &mut self,
        language: Language,
        with_inventory: bool,
        work: impl FnOnce(&mut WarmInstance) -> Result<T, CallError>,
    ) -> Result<T, Failure> {
        let position = self.held.iter().position(|warm| warm.runs(language, with_inventory)).unwrap_or(self.held.len());
        if position == self.held.len() {
            self.held.push(self.take_current(language, with_inventory)?);
        }
        let result = work(&mut self.held[position]);
        if !matches!(result, Ok(_) | Err(CallError::Failed(_))) {
            self.held.swap_remove(position);
        }
        Ok(result?)
    }

    fn take(&self, language: Language, with_inventory: bool) -> Result<WarmInstance, Failure> {
        let Self { engines, owner, is_for_slow, .. } = *self;
        let is_wanted = |warm: &WarmInstance| {
            warm.runs(language, with_inventory) && warm.is_for_slow == is_for_slow && warm.owner == *owner
        };
        let mut idle = engines.idle.lock();
        if let Some(warm) = idle.iter().rposition(is_wanted).and_then(|position| idle.remove(position)) {
            return Ok(warm);
        }
        drop(idle);
        let limits = engines.sandbox.limits();
        let (memory, size) = match owner {
            Owner::Cluster => (Limit::ClusterEngineMemory, limits.cluster_engine_memory),
            Owner::Tenant(_) => (Limit::Memory, limits.memory),
        };
        let instance = engines.engine(language)?.instantiate(memory)?;
        Ok(WarmInstance {
            owner: owner.clone(),
            is_for_slow,
            language,
            initial_memory: instance.memory(),
            instance,
            programs: HashMap::new(),
            programs_after_sweep: 0,
            cursor: with_inventory.then(|| engines.synced.start()),
            input: None,
            awaits_answers: false,
            answers: KeptAnswers::new(language, size.0),
            growth: 0,
        })
    }

    /// An instance that has seen every change of the inventory so far.
    fn take_current(&self, language: Language, with_inventory: bool) -> Result<WarmInstance, Failure> {
        let Engines { synced, sandbox, .. } = self.engines;
        loop {
            let mut warm = self.take(language, with_inventory)?;
            let Some(mut cursor) = warm.cursor else { return Ok(warm) };
            while let Some(change) = synced.next(&mut cursor) {
                warm.instance.update_inventory(&mut self.maintenance_call(), &change.path, change.object.as_deref())?;
                warm.cursor = Some(cursor);
                if Instant::now() >= self.deadline {
                    // The next request goes on from here.
                    self.engines.give_back(warm);
                    return Err(sandbox.limits().breach(Limit::RequestTime).into());
                }
            }
            if synced.can_continue(cursor) {
                return Ok(warm);
            }
        }
    }

    /// Not bound by the request's deadline, since a breach would cost the instance.
    fn maintenance_call(&self) -> Call {
        Call::new(Instant::now() + self.engines.sandbox.limits().request_time, SystemTime::UNIX_EPOCH, 0)
    }
}

impl Drop for Session<'_> {
    fn drop(&mut self) {
        let mark = self.engines.sandbox.limits().engine_memory_mark.0;
        for warm in self.held.drain(..).filter(|warm| warm.growth + warm.answers.unused_growth() <= mark) {
            self.engines.give_back(warm);
        }
    }
}

impl WarmInstance {
    fn taken_by_tenant(&self) -> usize {
        if self.owner == Owner::Cluster { 0 } else { self.instance.memory().saturating_sub(self.initial_memory) }
    }

    fn runs(&self, language: Language, with_inventory: bool) -> bool {
        self.language == language && self.cursor.is_some() == with_inventory
    }

    fn program_of(&mut self, guest: &Guest, checked: &CheckedSource, call: &mut Call) -> Result<u32, CallError> {
        if let Some((program, _)) = self.programs.get(&Arc::as_ptr(&guest.token).addr()) {
            return Ok(*program);
        }
        let loaded = self.load(call, &checked.source, &guest.parameters, &guest.token)?;
        Ok(loaded.map_err(|refusal| CallError::Failed(refusal.message))?.id)
    }

    fn run<T>(
        &mut self,
        program: u32,
        input: &Input,
        answers: &[Answer],
        call: &mut Call,
        evaluate: CallEngine<T>,
    ) -> Result<Step<T>, CallError> {
        let (whole, kept) = self.answers.prepare(&mut self.instance, call, answers)?;
        let before = self.instance.memory();
        self.set_input(input, call)?;
        let step = evaluate(&mut self.instance, call, program, &whole, &kept);
        self.growth += self.instance.memory().saturating_sub(before);
        self.awaits_answers |= matches!(step, Ok(Step::Needs(_)));
        step
    }

    /// Gives the engine as little as it needs to have `input`: nothing, the latest changes, or all of it.
    fn set_input(&mut self, input: &Input, call: &mut Call) -> Result<(), CallError> {
        let set =
            self.input.take().filter(|set| Arc::ptr_eq(&set.json, &input.json) && self.instance.has_moment_of(call));
        match (set.map(|set| set.changes), &input.changes) {
            (Some(None), None) => {}
            (_, None) => self.instance.set_input(call, &input.json)?,
            (known, Some(log)) => {
                let mut changes = known.flatten().and_then(|known| log.since(&known));
                if changes.is_none() {
                    self.instance.set_draft(call, &input.json)?;
                    changes = log.since(&ChangeLog::default());
                }
                let changes = changes.into_iter().flatten();
                let changes = changes.map(|one| Change {
                    path: &one.path,
                    had_value: one.old.is_some(),
                    value: one.new.as_deref(),
                });
                let changes = changes.collect_vec();
                if !changes.is_empty() {
                    self.instance.patch_draft(call, &changes)?;
                }
            }
        }
        self.input = Some(input.clone());
        Ok(())
    }

    fn load(
        &mut self,
        call: &mut Call,
        source: &Source,
        parameters: &str,
        token: &Token,
    ) -> Result<Result<Program, Diagnostic>, CallError> {
        if self.programs.len() > self.programs_after_sweep + self.programs_after_sweep / 4 {
            for (_, (program, _)) in self.programs.extract_if(|_, (_, token)| token.strong_count() == 0) {
                self.instance.unload(call, program)?;
            }
            self.programs_after_sweep = self.programs.len();
        }
        // An engine may build a program in the space where it keeps its input.
        self.input = None;
        let loaded = self.instance.load(call, source, parameters)?;
        if let Ok(program) = &loaded {
            self.programs.insert(Arc::as_ptr(token).addr(), (program.id, Arc::downgrade(token)));
        }
        Ok(loaded)
    }
}

#[cfg(test)]
mod tests {
    use witgate_limits::{Bytes, Limits};

    use super::*;

    #[test]
    fn tenants_idle_instances_are_bounded_in_memory_and_the_largest_go() {
        let limits = Limits { memory: Bytes(32 << 20), ..Limits::default() };
        let engines = Engines::new(witgate_test_guests::sandbox(limits), witgate_embedded::ENGINES);
        let use_once = |tenant: &str, bytes: usize| {
            let owner = Owner::Tenant(tenant.to_owned());
            let mut warm = engines.session(&owner, far(), false).take(Language::Rego, false).unwrap();
            warm.instance.set_input(&mut Call::new(far(), SystemTime::UNIX_EPOCH, 0), &text(bytes)).unwrap();
            let taken = warm.taken_by_tenant();
            engines.give_back(warm);
            taken
        };
        use_once("modest", 10);
        let taken: usize = (0..20).map(|number| use_once(&format!("hog-{number}"), 6 << 20)).sum();
        let idle = engines.idle.lock();
        assert!(taken > 64 << 20 && idle.iter().map(WarmInstance::taken_by_tenant).sum::<usize>() <= 64 << 20);
        assert_eq!(idle[0].owner, Owner::Tenant("modest".to_owned()));
        drop(idle);
        engines.forget(&Owner::Tenant("modest".to_owned()));
        assert_ne!(engines.idle.lock()[0].owner, Owner::Tenant("modest".to_owned()));
    }

    fn far() -> Instant {
        Instant::now() + std::time::Duration::from_secs(600)
    }

    fn text(bytes: usize) -> String {
        format!(r#"{{"object": "{}"}}"#, "x".repeat(bytes))
    }
}
