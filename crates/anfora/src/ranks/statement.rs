//! What each rank tells all the others whenever they meet. Its size is fixed, so ranks that have come for
//! different purposes still understand each other.

/// One rank's message. The fields that ranks only compare are hashes.
#[derive(Clone, Copy, Default, bytemuck::Pod, bytemuck::Zeroable)]
#[repr(C)]
pub(super) struct RankStatement {
    pub refuses: u64,
    /// A hash of the weights' names and types when ranks first meet, and zero before a step.
    pub model: u64,
    pub update: u64,
    pub inputs: u64,
    pub graph: u64,
    pub steps: u64,
    pub hyper: u64,
    pub buckets: u64,
    pub rows: u64,
    pub labels: u64,
    pub is_edited: u64,
}

/// Names the first two ranks that differ in what must be the same.
pub(super) fn disagreement(all: &[RankStatement]) -> Option<String> {
    all.iter().enumerate().find_map(|(rank, own)| {
        let first_alike = all.iter().position(|other| other.inputs == own.inputs)?;
        let (with, how) =
            [0, first_alike].into_iter().find_map(|with| Some((with, difference(&all[with], own)?)))?;
        Some(format!("ranks {with} and {rank} disagree: {how}"))
    })
}

fn difference(a: &RankStatement, b: &RankStatement) -> Option<String> {
    let another_step = |how: &str| format!("they have not compiled the same step: {how}");
    Some(match () {
        () if (a.model == 0) != (b.model == 0) => "only one of them is taking a step".into(),
        () if a.model != b.model => {
            "the names or types of their weights or optimizer state differ, their kinds of device, or their steps so far".into()
        }
        () if a.update != b.update => another_step("they train other parameters, or in another way"),
        () if a.inputs == b.inputs && a.graph != b.graph => another_step("their models or losses differ"),
        () if a.steps != b.steps => format!("they have taken {} and {} steps", a.steps, b.steps),
        () if a.buckets != b.buckets => another_step("they would send sums of other sizes"),
        () if a.hyper != b.hyper => {
            "their learning rates, or their optimizers' other hyperparameters, differ".into()
        }
        () => return None,
    })
}
