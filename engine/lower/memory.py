"""What a branch or a loop's body changes outside itself."""


class Memory:
    pass
