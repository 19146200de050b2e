//! Gives registers to the values of straight-line code. When none is free, the value whose next use is
//! furthest away goes to the frame.

use std::ops::Range;

use super::Machine;
use crate::memory::Scratch;

pub struct VirtualRegister<Place> {
    /// Where it is when it has none of the allocator's registers: in memory, or in a register of its own.
    pub home: Option<Place>,
    /// The times of its remaining uses, last first.
    pub uses: Vec<usize>,
}

pub struct Allocator<M: Machine> {
    values: Vec<VirtualRegister<M::Place>>,
    /// Each register, and the value in it.
    registers: Vec<(M::Place, Option<usize>)>,
    pub frame: Scratch,
}

impl<M: Machine> Allocator<M> {
    /// Four registers are enough.
    pub fn new(values: Vec<VirtualRegister<M::Place>>, registers: Range<u32>, frame: Scratch) -> Self {
        Self { values, registers: registers.map(|number| (M::register(number), None)).collect(), frame }
    }

    fn held(&self, value: usize) -> Option<M::Place> {
        self.registers.iter().find(|(_, held)| *held == Some(value)).map(|&(register, _)| register)
    }

    /// A register or memory that has the value.
    pub fn anywhere(&self, value: usize) -> M::Place {
        self.held(value).or(self.values[value].home).expect("a value is made before it is used")
    }

    pub fn in_register(&mut self, value: usize, assembler: &mut M) -> M::Place {
        let place = self.anywhere(value);
        if !M::is_memory(place) {
            return place;
        }
        let register = self.define(value, assembler);
        assembler.copy(register, place);
        register
    }

    /// Whether the value is in a register that the current instruction may overwrite.
    pub fn is_dying(&self, value: usize) -> bool {
        let uses = &self.values[value].uses;
        self.held(value).is_some() && uses.first() == uses.last()
    }

    /// A register for a value. Sources that have not been released keep theirs, as their use is nearest.
    pub fn define(&mut self, value: usize, assembler: &mut M) -> M::Place {
        let next_use =
            |held: Option<usize>| held.map_or(Some(&usize::MAX), |held| self.values[held].uses.last());
        let (register, held) =
            self.registers.iter_mut().rev().max_by_key(|(_, held)| next_use(*held)).expect("a register");
        if let Some(evicted) = held.replace(value)
            && self.values[evicted].home.is_none()
        {
            assembler.copy(*self.values[evicted].home.insert(M::frame_slot(&mut self.frame)), *register);
        }
        *register
    }

    /// Defines a value as one that is in memory already.
    #[cfg(target_arch = "x86_64")]
    pub fn leave_at(&mut self, value: usize, home: M::Place) {
        self.values[value].home = Some(home);
    }

    /// Gives a dying value's register to another.
    pub fn inherit(&mut self, value: usize, dying: usize) {
        self.registers
            .iter_mut()
            .filter(|(_, held)| *held == Some(dying))
            .for_each(|(_, held)| *held = Some(value));
    }

    /// Notes a use of each source.
    pub fn release(&mut self, sources: &[usize]) {
        sources.iter().for_each(|&source| _ = self.values[source].uses.pop());
        for (_, held) in &mut self.registers {
            held.take_if(|held| self.values[*held].uses.is_empty());
        }
    }
}
