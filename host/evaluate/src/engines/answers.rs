//! The large answers that a warm instance has parsed. It keeps each for as long as the host holds the same [`Found`].

use std::time::{Duration, Instant};

use witgate_api::model::Language;
use witgate_sandbox::{Call, CallError, EngineInstance, KeptAnswer};
use witgate_semantics::{Found, WeakFound};

use crate::Answer;

/// A smaller answer is passed with each call.
const SMALLEST_KEPT: usize = 4 << 10;
/// Beyond this many, and beyond this part of the instance's memory limit, the least recently used are forgotten.
const MOST_KEPT: usize = 64;
const PART_OF_MEMORY: usize = 4;
/// An answer that has changed is soon followed by the next, which needs the same memory.
const MEMORY_RESERVED_FOR: Duration = Duration::from_secs(60);

pub(super) struct KeptAnswers {
    language: Language,
    room: usize,
    /// Least recently used first.
    kept: Vec<Kept>,
    last_id: u32,
    /// What the instance has grown by to hold answers.
    growth: usize,
    /// When it last held one.
    held_at: Option<Instant>,
}

struct Kept {
    id: u32,
    found: WeakFound,
    weight: usize,
}

impl KeptAnswers {
    pub(super) fn new(language: Language, memory_limit: usize) -> Self {
        Self { language, room: memory_limit / PART_OF_MEMORY, kept: Vec::new(), last_id: 0, growth: 0, held_at: None }
    }

    /// Whether the instance has ever kept an answer.
    pub(super) fn is_used(&self) -> bool {
        self.held_at.is_some()
    }

    /// What the instance has grown by for answers that it has not needed for a while.
    pub(super) fn unused_growth(&self) -> usize {
        let is_unused = self.kept.is_empty() && self.held_at.is_some_and(|at| at.elapsed() > MEMORY_RESERVED_FOR);
        if is_unused { self.growth } else { 0 }
    }

    /// Divides the answers of one call into those to pass whole, and those that the instance now keeps.
    pub(super) fn prepare<'a>(
        &mut self,
        instance: &mut EngineInstance,
        call: &mut Call,
        answers: &'a [Answer],
    ) -> Result<(Vec<witgate_sandbox::Answer<'a>>, Vec<KeptAnswer>), CallError> {
        if !self.kept.is_empty() {
            self.held_at = Some(Instant::now());
        }
        for gone in self.kept.extract_if(.., |kept| kept.found.is_gone()) {
            instance.forget(call, gone.id)?;
        }
        let (mut whole, mut kept) = (Vec::new(), Vec::new());
        for answer @ Answer { query, objects } in answers {
            // Only `review` can hide an object, and only Rego looks anything up there.
            if objects.bytes() < SMALLEST_KEPT || objects.hidden().is_some() && self.language != Language::Rego {
                whole.push(answer.borrowed());
                continue;
            }
            let entry = match self.kept.iter().position(|kept| kept.found.is(objects)) {
                Some(position) => self.kept.remove(position),
                None => self.keep(instance, call, objects, answers)?,
            };
            let hidden = objects.hidden().map(|position| position as u32);
            kept.push(KeptAnswer { query: query.clone(), id: entry.id, hidden });
            self.kept.push(entry);
        }
        Ok((whole, kept))
    }

    /// Makes room for `found`, but never at the cost of the answers that are `needed` with it.
    fn keep(
        &mut self,
        instance: &mut EngineInstance,
        call: &mut Call,
        found: &Found,
        needed: &[Answer],
    ) -> Result<Kept, CallError> {
        // About what each engine's values take for a byte of JSON.
        let weight = found.bytes() * if self.language == Language::Rego { 2 } else { 12 };
        let is_spare = |kept: &Kept| !needed.iter().any(|answer| kept.found.is(&answer.objects));
        while (self.kept.len() >= MOST_KEPT
            || self.kept.iter().map(|kept| kept.weight).sum::<usize>() + weight > self.room)
            && let Some(position) = self.kept.iter().position(is_spare)
        {
            instance.forget(call, self.kept.remove(position).id)?;
        }
        self.last_id = self.last_id.wrapping_add(1);
        self.held_at = Some(Instant::now());
        let before = instance.memory();
        let kept = instance.keep(call, self.last_id, &Vec::from_iter(found.with_hidden()));
        self.growth += instance.memory().saturating_sub(before);
        kept.map(|()| Kept { id: self.last_id, found: found.downgrade(), weight })
    }
}
