"""What other libraries call our keys. The nearest spelling of such a name is often another key altogether."""

from __future__ import annotations


def _each(names: str, remedy: str) -> dict[str, str]:
    return dict.fromkeys(names.split(), remedy)


_TYPE = {
    **_each("class_path _component_ target class_name name _name_ cls", "Write the class as type, or as _target_."),
    **_each("init_args args kwargs", "Write these options beside type, and not under a key of their own."),
}
IN_SCHEDULES = {
    **_TYPE,
    **_each("warmup_steps num_warmup_steps warmup_iters warmup_updates warmup_t", "Write warmup."),
    **_each("warmup_epochs", "Write warmup, with the unit: 5 epochs."),
    **_each("warmup_ratio warmup_frac warmup_fraction warmup_proportion", "Write warmup, as a percentage: 10%."),
    **_each("warmup_lr warmup_lr_init warmup_start_lr warmup_init_lr init_lr", "Write warmup_from_value."),
    **_each("warmup_factor", "Write warmup_from."),
    **_each("min_lr eta_min lr_min lr_end end_lr final_lr lr_final", "Write final_value, in a type such as cosine."),
    **_each("min_lr_rate min_lr_ratio min_lr_factor alpha_f lrf", "Write final_factor, in a type such as cosine."),
    **_each("num_training_steps total_steps max_steps max_iters T_max t_initial", "Write steps, or leave it out."),
    **_each("epochs num_epochs max_epochs", "Write steps, with the unit: 90 epochs."),
    **_each("decay_steps num_decay_steps cooldown_steps", "Write decay, in a type such as linear."),
    **_each("num_cycles", "Write cycles."),
    **_each("decay_rate", "Write gamma."),
    **_each("step_size", "Write every, with staircase: true, in the type exponential."),
    **_each("by_epoch t_in_epochs", "Write interval: epoch, or leave it out."),
}
IN_OPTIMIZERS = {
    **_TYPE,
    **_each("learning_rate base_lr", "Write lr."),
    **_each("wd", "Write weight_decay."),
    **_each("sched scheduler lr_scheduler", "Move it beside the optimizer block, and call it schedule."),
    **_each("epsilon adam_epsilon", "Write eps."),
    **_each("beta1 beta2 beta_1 beta_2 b1 b2 adam_beta1 adam_beta2", "Write betas, such as [0.9, 0.95]."),
}
IN_GROUPS = {
    **_each("warmup_epochs warmup_ratio num_warmup_steps", "Write schedule: {type: ..., warmup: ...}."),
    **_each("min_lr", "Write schedule: {type: cosine, final_value: ...}."),
    **_each("grad_clip clip_grad clip_grad_norm gradient_clip_val gradient_clipping", "Call it max_grad_norm."),
    **_each("param_groups paramwise_cfg", "Write groups, a mapping from names to {match: ..., lr: ...}."),
    **_each("optimizer_in_bwd optim_in_bwd optimizer_in_backward", "Call it in_backward, at the top level."),
    **_each("sched", "Call it schedule, and write its name as type, such as {type: cosine, warmup: 500}."),
    **_each("name", "Name the class in the optimizer block, such as optimizer: {type: AdamW}."),
    **_each("params", "Select a group's tensors with match."),
    **_each("lr_scale lr_multiplier", "Call it lr_mult, in a group or a rule."),
    **_each("decay_mult wd_mult wd_multiplier", "Call it weight_decay_mult, in a group or a rule."),
}
