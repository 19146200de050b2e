//! Connects the ranks' GPUs, through the library that connects their hosts.

use anfora_program::{Argument, CollectiveKind, Device, DeviceBucket, Rendezvous, Role, RunError};

use super::ProcessGroup;
use crate::{DType, Error, Tensor};

impl ProcessGroup {
    /// From now on, buckets travel by the device's own library, if it has one. If it fails on one rank it fails on all.
    pub(crate) fn connect(&mut self, device: &dyn Device) -> Result<(), Error> {
        let (rank, ranks, time_limit) = (self.rank(), self.ranks(), self.time_limit());
        let mut refusal = None;
        let broadcast = &mut |bytes: &mut [u8]| {
            // The library would wait for ever for a rank that has failed before this.
            let first = self.meet("connecting").and_then(|()| self.broadcast_bytes(bytes));
            first.map_err(|why| RunError::Peers(refusal.insert(why).to_string()))
        };
        let communicator = device.connect(Rendezvous { rank, ranks, time_limit, broadcast });
        refusal.map_or(Ok(()), Err)?;
        self.communicator = communicator.inspect_err(|why| self.refuse(&why.to_string()))?;
        self.meet("connected")?;
        if self.communicator.is_none() {
            return Ok(());
        }
        let mut fault = None;
        for dtype in [DType::F32, DType::F64, DType::I64] {
            for kind in [CollectiveKind::AllReduce, CollectiveKind::ReduceScatter, CollectiveKind::AllGather]
            {
                if !self.agrees_with_hosts(device, kind, dtype)? {
                    fault.get_or_insert(format!(
                        "these GPUs have failed the trial of {} in {dtype}",
                        kind.name()
                    ));
                }
            }
        }
        let Some(fault) = fault else { return self.meet("tried") };
        self.refuse(&fault);
        Err(Error::Ranks(fault))
    }

    /// Few of the library's versions and transports have been tested, so a small case comes first.
    fn agrees_with_hosts(
        &mut self,
        device: &dyn Device,
        kind: CollectiveKind,
        dtype: DType,
    ) -> Result<bool, Error> {
        const SHARE: usize = 5;
        let (rank, len) = (self.rank(), SHARE * self.ranks());
        let own = Tensor::from_fn(dtype, &[len], |at| (((3 * at + rank) % 11 + 1) as i64).into())?;
        let mut stored = device.store(own.clone())?;
        let Argument::Device(slice) = stored.argument(Role::State) else { return Ok(false) };
        let bucket = DeviceBucket { dtype, address: slice.address(), len };
        self.ask_device(|communicator| communicator.start(kind, bucket).and_then(|()| communicator.wait()))?;
        let expected =
            self.ask(|collective| collective.start(kind, own).and_then(|()| collective.finish_sum()))?;
        let mut defined =
            if kind == CollectiveKind::ReduceScatter { SHARE * rank..SHARE * (rank + 1) } else { 0..len };
        let found = stored.to_tensor()?;
        Ok(expected.len() == len && defined.all(|at| found.get(at) == expected.get(at)))
    }
}
