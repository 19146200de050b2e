//! How arguments reach a program, checked on the emulator and on a real GPU.

use anfora_conformance::{Case, ProgramBuilder, RunResult};
use anfora_core::{DType, Tensor};
use anfora_program::{
    Argument, Arguments, Device, DeviceSlice, Executable, Program, Role, RunError, Storage,
};

use super::cases;

/// A case's arguments in the device's memory, each at `shift` elements from an aligned address.
pub struct Placed {
    buffers: Vec<(Box<dyn Storage>, Tensor)>,
    shift: usize,
}

impl Placed {
    pub fn new(device: &dyn Device, arguments: &[Tensor], shift: usize) -> Self {
        let place = |tensor: &Tensor| {
            let element = |at: usize| at.checked_sub(shift).map_or(0.into(), |at| tensor.get(at));
            let shifted = Tensor::from_fn(tensor.dtype(), &[tensor.len() + shift], element).unwrap();
            (device.store(shifted).unwrap(), tensor.clone())
        };
        Self { buffers: arguments.iter().map(place).collect(), shift }
    }

    pub fn arguments(&mut self) -> impl Iterator<Item = Argument<'_>> {
        self.buffers.iter_mut().map(|(storage, like)| {
            let Argument::Device(slice) = storage.argument(Role::State) else { unreachable!() };
            let address = slice.address() + (self.shift * like.dtype().size()) as u64;
            // SAFETY: this is the end of the storage, which stays borrowed.
            Argument::Device(unsafe { DeviceSlice::new(address, like.bytes().len()) })
        })
    }

    fn run(&mut self, executable: &mut dyn Executable) -> RunResult {
        let result = executable.run(&mut self.arguments());
        RunResult { result, arguments: self.contents() }
    }

    fn contents(&self) -> Vec<Tensor> {
        let contents = self.buffers.iter().map(|(storage, like)| {
            let stored = storage.to_tensor().unwrap();
            Tensor::from_bytes(
                like.dtype(),
                like.shape(),
                &stored.bytes()[self.shift * like.dtype().size()..],
            )
            .unwrap()
        });
        contents.collect()
    }
}

pub fn check(device: &dyn Device) {
    let case = cases::training_step(12, &[200, 84, 24, 24, 5]);
    let executable = &mut *device.load(case.program.clone()).unwrap();
    follows_moved_and_misaligned_arguments(device, &case, executable);
    recovers_from_a_failed_check(device, &case, executable);
    profiles_each_step(device, &case, executable);
    refuses_wrong_arguments(device, &case, executable);
    copes_with_no_memory_and_too_much(device);
}

fn follows_moved_and_misaligned_arguments(device: &dyn Device, case: &Case, executable: &mut dyn Executable) {
    let mut places = [0, 4, 1].map(|shift| Placed::new(device, &case.arguments, shift));
    let mut case = case.clone();
    for _ in 0..2 {
        let expected = case.expected();
        for place in &mut places {
            case.compare(&place.run(executable), &expected).unwrap();
        }
        case.arguments = expected.arguments;
    }
}

fn recovers_from_a_failed_check(device: &dyn Device, case: &Case, executable: &mut dyn Executable) {
    let mut arguments = case.arguments.clone();
    arguments[0].as_mut_slice::<i64>().unwrap()[7] = -3;
    let outcome = Placed::new(device, &arguments, 0).run(executable);
    assert_eq!(outcome.result, Err(RunError::Check { id: 0, position: 7, value: -3 }));
    assert_eq!(outcome.arguments[2..], arguments[2..]);
    case.compare(&Placed::new(device, &case.arguments, 0).run(executable), &case.expected()).unwrap();
}

fn profiles_each_step(device: &dyn Device, case: &Case, executable: &mut dyn Executable) {
    let mut place = Placed::new(device, &case.arguments, 0);
    let times = executable.profile(&mut place.arguments()).unwrap();
    assert_eq!(times.len(), case.program.steps.len());
    assert!(times.iter().any(|time| !time.is_zero()));
    case.compare(&RunResult { result: Ok(()), arguments: place.contents() }, &case.expected()).unwrap();
}

fn refuses_wrong_arguments(device: &dyn Device, case: &Case, executable: &mut dyn Executable) {
    let mut place = Placed::new(device, &case.arguments, 0);
    let mut on_host = case.arguments.clone();
    let mut refuses =
        |arguments: Arguments| assert!(matches!(executable.run(arguments), Err(RunError::Invalid(_))));
    refuses(&mut place.arguments().take(3));
    refuses(&mut place.arguments().skip(1));
    refuses(&mut place.arguments().chain([Argument::Read(&[])]));
    refuses(&mut on_host.iter_mut().map(|tensor| tensor.argument(Role::State)));
    assert_eq!(place.contents(), case.arguments);
}

fn copes_with_no_memory_and_too_much(device: &dyn Device) {
    let mut builder = ProgramBuilder::default();
    for role in [Role::Input, Role::Output, Role::State] {
        builder.argument(role, Tensor::zeros(DType::F32, &[0]).unwrap());
    }
    builder.finish("nothing to do", 0.0, Vec::new()).check(device).unwrap();
    for arena_bytes in [1 << 50, usize::MAX] {
        let loaded = device.load(Program { arena_bytes, ..Program::default() });
        assert!(matches!(loaded, Err(RunError::OutOfMemory { .. })));
    }
}
